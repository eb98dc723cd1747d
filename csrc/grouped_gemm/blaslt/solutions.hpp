// The functions of hipblaslt_ext that know its solutions. They are C++, so they are found in
// torch's copy of the library by their mangled names.
#pragma once

#include <hipblaslt/hipblaslt.h>

#include <string>
#include <vector>

#include "grouped_gemm/runtime/platform.hpp"

namespace grouped_gemm::blaslt::solutions {

template <class Function>
Function* find(const char* name) {
  return reinterpret_cast<Function*>(from_torch(name));
}

inline hipblasStatus_t from_indices(hipblasLtHandle_t handle, std::vector<int>& indices,
                                    std::vector<hipblasLtMatmulHeuristicResult_t>& results) {
  static const auto function = find<decltype(from_indices)>(
      "_ZN13hipblaslt_ext17getAlgosFromIndexEPvRSt6vectorIiSaIiEERS1_I33_"
      "hipblasLtMatmulHeuristicResult_tSaIS5_EE");
  return function(handle, indices, results);
}

// It also fits `algorithm` to the problem.
inline hipblasStatus_t supports(hipblasLtHandle_t handle, hipblasLtMatmulDesc_t operation,
                                const void* alpha, hipblasLtMatrixLayout_t a,
                                hipblasLtMatrixLayout_t b, const void* beta,
                                hipblasLtMatrixLayout_t c, hipblasLtMatrixLayout_t d,
                                hipblasLtMatmulAlgo_t& algorithm, size_t& workspace_bytes) {
  static const auto function = find<decltype(supports)>(
      "_ZN13hipblaslt_ext21matmulIsAlgoSupportedEPvP27hipblasLtMatmulDescOpaque_"
      "tPKvP29hipblasLtMatrixLayoutOpaque_tS6_S4_S6_S6_R22_hipblasLtMatmulAlgo_tRm");
  return function(handle, operation, alpha, a, b, beta, c, d, algorithm, workspace_bytes);
}

// Empty where the library is too old to say.
inline std::string kernel_name(hipblasLtHandle_t handle, hipblasLtMatmulAlgo_t& algorithm) {
  static const auto function = []() -> decltype(&kernel_name) {
    try {
      return find<decltype(kernel_name)>(
          "_ZN13hipblaslt_ext21getKernelNameFromAlgoB5cxx11EPvR22_hipblasLtMatmulAlgo_t");
    } catch (const std::runtime_error&) {
      return nullptr;
    }
  }();
  return function ? function(handle, algorithm) : "";
}

}  // namespace grouped_gemm::blaslt::solutions
