// What differs between cuBLASLt and hipBLASLt beyond their names.
#pragma once

#include <stdexcept>
#include <string>

#include "grouped_gemm/runtime/platform.hpp"
#include "grouped_gemm/runtime/problem.hpp"

#ifdef __HIP_PLATFORM_AMD__
#include "grouped_gemm/blaslt/solutions.hpp"
#else
#include <cublasLt.h>
#endif

namespace grouped_gemm::blaslt {

#ifdef __HIP_PLATFORM_AMD__
inline constexpr bool kHip = true;
#else
inline constexpr bool kHip = false;
#endif

// The library lacks what was asked for. Python sees a ValueError.
struct Unsupported : std::invalid_argument {
  using invalid_argument::invalid_argument;
};

void check(BLAS(Status_t) status, const char* what);
BLAS(LtHandle_t) make_handle();
GPU(DataType) data_type(DType dtype);
std::string algorithm_name(BLAS(LtHandle_t) handle, const BLAS(LtMatmulAlgo_t) & algorithm);

// Into how many parts it cuts the depth. hipBLASLt does not say, so there it is 1.
int splits_of(const BLAS(LtMatmulAlgo_t) & algorithm);

}  // namespace grouped_gemm::blaslt
