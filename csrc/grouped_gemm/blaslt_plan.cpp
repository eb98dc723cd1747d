// Both libraries are column-major, so they are given out^T = b^T @ a^T. ORDER_ROW is no way out:
// hipBLASLt has accepted it and then read the data as column-major.
#include "grouped_gemm/blaslt_plan.hpp"

namespace grouped_gemm::blaslt {
namespace {

auto data_type(DType dtype) {
  if (dtype == DType::kBFloat16) return GPU_TYPE(R_16BF);
  if (dtype == DType::kFloat16) return GPU_TYPE(R_16F);
  return dtype == DType::kFloat32 ? GPU_TYPE(R_32F) : GPU_TYPE(R_64F);
}

bool is_row_major(const Stack& matrix) { return matrix.column_stride == 1; }

template <class T>
void set(BLAS(LtMatmulDesc_t) operation, BLAS(LtMatmulDescAttributes_t) name, T value) {
  check(BLAS_CALL(LtMatmulDescSetAttribute)(operation, name, &value, sizeof(value)),
        "describing the matmul");
}

template <class T>
void set(BLAS(LtMatmulPreference_t) preference, BLAS(LtMatmulPreferenceAttributes_t) name,
         T value) {
  check(BLAS_CALL(LtMatmulPreferenceSetAttribute)(preference, name, &value, sizeof(value)),
        "setting a preference");
}

}  // namespace

void check(BLAS(Status_t) status, const char* what) {
  if (status == BLAS_ENUM(_STATUS_SUCCESS)) return;
  throw std::runtime_error(std::string("grouped_gemm: ") + what + " failed with BLASLt status " +
                           std::to_string(status));
}

Plan::Owned<BLAS(LtMatrixLayout_t)> Plan::layout(const Stack& matrix) {
  const Stack lines = is_row_major(matrix) ? matrix : matrix.transposed();
  // A single line's stride is arbitrary, but the library checks it.
  const int64_t stride = lines.rows == 1 ? (lines.columns + 7) / 8 * 8 : lines.row_stride;
  BLAS(LtMatrixLayout_t) created;
  check(BLAS_CALL(LtMatrixLayoutCreate)(&created, data_type(lines.dtype), lines.columns, lines.rows,
                                        stride),
        "describing a matrix");
  return {created, BLAS_CALL(LtMatrixLayoutDestroy)};
}

Plan::Owned<BLAS(LtMatmulDesc_t)> Plan::operation(const Matmul& matmul) {
  const bool wide = matmul.a.dtype == DType::kFloat64;
  const auto compute = wide          ? BLAS_ENUM(_COMPUTE_64F)
                       : matmul.tf32 ? BLAS_ENUM(_COMPUTE_32F_FAST_TF32)
                                     : BLAS_ENUM(_COMPUTE_32F);
  BLAS(LtMatmulDesc_t) created;
  check(BLAS_CALL(LtMatmulDescCreate)(&created, compute, wide ? GPU_TYPE(R_64F) : GPU_TYPE(R_32F)),
        "describing the matmul");
  Owned<BLAS(LtMatmulDesc_t)> owned(created, BLAS_CALL(LtMatmulDescDestroy));

  auto transpose = [](const Stack& matrix) -> int32_t {
    return is_row_major(matrix) ? BLAS_ENUM(_OP_N) : BLAS_ENUM(_OP_T);
  };
  set(created, BLAS_ENUM(LT_MATMUL_DESC_TRANSA), transpose(matmul.b));
  set(created, BLAS_ENUM(LT_MATMUL_DESC_TRANSB), transpose(matmul.a));
  if (matmul.bias) {
    set<uint32_t>(created, BLAS_ENUM(LT_MATMUL_DESC_EPILOGUE), BLAS_ENUM(LT_EPILOGUE_BIAS));
    set(created, BLAS_ENUM(LT_MATMUL_DESC_BIAS_POINTER), matmul.bias);
#ifdef __HIP_PLATFORM_AMD__
    set<int32_t>(created, HIPBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, data_type(matmul.out.dtype));
#endif
  }
  return owned;
}

Plan::Plan(BLAS(LtHandle_t) handle, const Matmul& matmul, size_t workspace_bytes)
    : operation_(operation(matmul)),
      a_(layout(matmul.a)),
      b_(layout(matmul.b)),
      out_(layout(matmul.out)),
      workspace_bytes_(workspace_bytes) {
  BLAS(LtMatmulPreference_t) preference;
  check(BLAS_CALL(LtMatmulPreferenceCreate)(&preference), "creating a preference");
  const Owned<decltype(preference)> owned(preference, BLAS_CALL(LtMatmulPreferenceDestroy));
  set<uint64_t>(preference, BLAS_ENUM(LT_MATMUL_PREF_MAX_WORKSPACE_BYTES), workspace_bytes);
#ifndef __HIP_PLATFORM_AMD__
  // By default cuBLASLt assumes 256 bytes, and may sum a split K in the output's type.
  for (auto name :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set<uint32_t>(preference, name, 16);
  }
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
#endif

  BLAS(LtMatmulHeuristicResult_t) best{};
  int found = 0;
  check(BLAS_CALL(LtMatmulAlgoGetHeuristic)(handle, operation_.get(), b_.get(), a_.get(),
                                            out_.get(), out_.get(), preference, 1, &best, &found),
        "the search for an algorithm");
  if (found == 0) {
    throw std::runtime_error(
        "grouped_gemm: BLASLt has no algorithm for M, K, N = " + std::to_string(matmul.a.rows) +
        ", " + std::to_string(matmul.a.columns) + ", " + std::to_string(matmul.b.columns) +
        " in these types; use backend='torch'");
  }
  algorithm_ = best.algo;
}

void Plan::run(BLAS(LtHandle_t) handle, const Matmul& matmul, void* workspace,
               GPU(Stream_t) stream) {
  if (matmul.bias) set(operation_.get(), BLAS_ENUM(LT_MATMUL_DESC_BIAS_POINTER), matmul.bias);
  static constexpr float kFloats[] = {0, 1};
  static constexpr double kDoubles[] = {0, 1};
  auto scalar = [&](bool one) -> const void* {
    if (matmul.a.dtype == DType::kFloat64) return &kDoubles[one];
    return &kFloats[one];
  };
  check(BLAS_CALL(LtMatmul)(handle, operation_.get(), scalar(true), matmul.b.data, b_.get(),
                            matmul.a.data, a_.get(), scalar(matmul.accumulate), matmul.out.data,
                            out_.get(), matmul.out.data, out_.get(), &algorithm_, workspace,
                            workspace_bytes_, stream),
        "the matmul");
}

}  // namespace grouped_gemm::blaslt
