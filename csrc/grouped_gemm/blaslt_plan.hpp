// One matmul of the vendor's library, with its descriptors and its algorithm.
#pragma once

#include <memory>
#include <tuple>

#include "grouped_gemm/platform.hpp"
#include "grouped_gemm/problem.hpp"

#ifdef __HIP_PLATFORM_AMD__
#include <hipblaslt/hipblaslt.h>
#else
#include <cublasLt.h>
#endif

namespace grouped_gemm::blaslt {

void check(BLAS(Status_t) status, const char* what);

// out (+)= a @ b + bias, on single matrices that are not empty. a and b are contiguous along either
// dimension and out along its rows. Every line, and the bias, starts on 16 bytes.
struct Matmul {
  Stack a, b, out;
  const void* bias;  // of out's type, or null
  bool accumulate, tf32;

  // All that a Plan depends on.
  auto key() const {
    return std::tuple(a.rows, a.columns, b.columns, a.row_stride, a.column_stride, b.row_stride,
                      b.column_stride, out.row_stride, a.dtype, out.dtype, bias != nullptr, tf32);
  }
};

class Plan {
 public:
  Plan(BLAS(LtHandle_t) handle, const Matmul& matmul, size_t workspace_bytes);
  void run(BLAS(LtHandle_t) handle, const Matmul& matmul, void* workspace, GPU(Stream_t) stream);

 private:
  template <class Handle>
  using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, BLAS(Status_t) (*)(Handle)>;
  static Owned<BLAS(LtMatrixLayout_t)> layout(const Stack& matrix);
  static Owned<BLAS(LtMatmulDesc_t)> operation(const Matmul& matmul);

  Owned<BLAS(LtMatmulDesc_t)> operation_;
  Owned<BLAS(LtMatrixLayout_t)> a_, b_, out_;
  BLAS(LtMatmulAlgo_t) algorithm_;
  size_t workspace_bytes_;
};

}  // namespace grouped_gemm::blaslt
