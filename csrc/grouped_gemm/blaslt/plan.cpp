// Both libraries are column-major, so they are given out^T = b^T @ a^T. ORDER_ROW is no way out:
// hipBLASLt has accepted it and then read the data as column-major.
#include "grouped_gemm/blaslt/plan.hpp"

#include <algorithm>
#include <cstdio>

#include "grouped_gemm/blaslt/quirks.hpp"

namespace grouped_gemm::blaslt {
namespace {

bool is_row_major(const Stack& matrix) { return matrix.column_stride == 1; }

// A single line's stride is arbitrary, but the library checks it.
int64_t line_stride(const Stack& lines) {
  return lines.rows == 1 ? (lines.columns + 15) / 16 * 16 : lines.row_stride;
}

template <class T>
void set(BLAS(LtMatmulDesc_t) operation, BLAS(LtMatmulDescAttributes_t) name, T value) {
  check(BLAS_CALL(LtMatmulDescSetAttribute)(operation, name, &value, sizeof(value)),
        "describing the matmul");
}

template <class T>
void set(BLAS(LtMatrixLayout_t) layout, BLAS(LtMatrixLayoutAttribute_t) name, T value) {
  check(BLAS_CALL(LtMatrixLayoutSetAttribute)(layout, name, &value, sizeof(value)),
        "describing a batch");
}

template <class T>
void set(BLAS(LtMatmulPreference_t) preference, BLAS(LtMatmulPreferenceAttributes_t) name,
         T value) {
  check(BLAS_CALL(LtMatmulPreferenceSetAttribute)(preference, name, &value, sizeof(value)),
        "setting a preference");
}

// Only what the epilogue uses is set: a spare attribute makes the matmul fail.
void describe_epilogue(BLAS(LtMatmulDesc_t) operation, const Matmul& matmul) {
  int epilogue = matmul.finish.epilogue;
  constexpr int kBgradA = BLAS_ENUM(LT_EPILOGUE_BGRADA), kBgradB = BLAS_ENUM(LT_EPILOGUE_BGRADB);
  if (epilogue == kBgradA || epilogue == kBgradB) epilogue = kBgradA + kBgradB - epilogue;
  set<uint32_t>(operation, BLAS_ENUM(LT_MATMUL_DESC_EPILOGUE), epilogue);

  const Stack &bias = matmul.bias, &aux = matmul.aux;
  const bool batched = matmul.out.count > 1;
  if (bias.data && (kHip || bias.dtype != matmul.out.dtype)) {
    set<int32_t>(operation, BLAS_ENUM(LT_MATMUL_DESC_BIAS_DATA_TYPE), data_type(bias.dtype));
  }
#ifndef __HIP_PLATFORM_AMD__
  if (bias.data && batched) set(operation, CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, bias.stride);
#endif
  if (!aux.data) return;

  const bool bitmask = aux.dtype == DType::kUInt8;
  const int unit = bitmask ? 8 : 1;
  set(operation, BLAS_ENUM(LT_MATMUL_DESC_EPILOGUE_AUX_LD), unit * line_stride(aux));
  if (batched) {
    set(operation, BLAS_ENUM(LT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE), unit * aux.stride);
  }
  // Beside an FP8 result, the library's default is 16 bits.
  if (bitmask || (aux.dtype == matmul.out.dtype && size_of(aux.dtype) > 1)) return;
#ifdef __HIP_PLATFORM_AMD__
  throw Unsupported("its auxiliary tensor has the output's type, and is never FP8");
#else
  set<int32_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_DATA_TYPE, data_type(aux.dtype));
#endif
}

// alpha or beta, in the type that the sums have.
union Scalar {
  Scalar(double value, DType operands) {
    if (operands == DType::kFloat64) {
      wide = value;
    } else if (operands == DType::kInt8) {
      whole = value;
    } else {
      narrow = value;
    }
  }
  double wide;
  float narrow;
  int32_t whole;
};

}  // namespace

Plan::Key Plan::key(const Matmul& m) {
  const Finish& f = m.finish;
  const int scales = !f.scale_a.data + 2 * !f.scale_b.data + 4 * !f.scale_out.data +
                     8 * !f.scale_aux.data + 16 * !f.aux_amax.data;
  const int64_t preferred = std::hash<std::string>{}(m.preferred), workspace = m.workspace_bytes;
  Key key{m.a.rows, m.a.columns, m.b.columns, m.out.count, f.epilogue, scales,
          m.tf32,   m.algorithm, preferred,   m.sms,       workspace};
  auto next = key.end();
  for (auto* x : {&m.a, &m.b, &m.c, &m.out, &m.bias, &m.aux}) {
    *--next = x->data ? static_cast<int>(x->dtype) : -1;
    for (int64_t stride : {x->stride, x->row_stride, x->column_stride}) *--next = stride;
  }
  return key;
}

Plan::Owned<BLAS(LtMatrixLayout_t)> Plan::layout(const Stack& matrix) {
  const Stack lines = is_row_major(matrix) ? matrix : matrix.transposed();
  BLAS(LtMatrixLayout_t) created;
  check(BLAS_CALL(LtMatrixLayoutCreate)(&created, data_type(lines.dtype), lines.columns, lines.rows,
                                        line_stride(lines)),
        "describing a matrix");
  Owned<BLAS(LtMatrixLayout_t)> owned(created, BLAS_CALL(LtMatrixLayoutDestroy));
  if (matrix.count > 1) {
    set<int32_t>(created, BLAS_ENUM(LT_MATRIX_LAYOUT_BATCH_COUNT), matrix.count);
    set(created, BLAS_ENUM(LT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET), matrix.stride);
  }
  return owned;
}

Plan::Owned<BLAS(LtMatmulDesc_t)> Plan::operation(const Matmul& matmul) {
  auto compute = matmul.tf32 ? BLAS_ENUM(_COMPUTE_32F_FAST_TF32) : BLAS_ENUM(_COMPUTE_32F);
  auto scalars = GPU_TYPE(R_32F);
  if (matmul.a.dtype == DType::kFloat64)
    compute = BLAS_ENUM(_COMPUTE_64F), scalars = GPU_TYPE(R_64F);
  if (matmul.a.dtype == DType::kInt8) compute = BLAS_ENUM(_COMPUTE_32I), scalars = GPU_TYPE(R_32I);
  BLAS(LtMatmulDesc_t) created;
  check(BLAS_CALL(LtMatmulDescCreate)(&created, compute, scalars), "describing the matmul");
  Owned<BLAS(LtMatmulDesc_t)> owned(created, BLAS_CALL(LtMatmulDescDestroy));

  auto transpose = [](const Stack& matrix) -> int32_t {
    return is_row_major(matrix) ? BLAS_ENUM(_OP_N) : BLAS_ENUM(_OP_T);
  };
  set(created, BLAS_ENUM(LT_MATMUL_DESC_TRANSA), transpose(matmul.b));
  set(created, BLAS_ENUM(LT_MATMUL_DESC_TRANSB), transpose(matmul.a));
#ifndef __HIP_PLATFORM_AMD__
  if (matmul.sms) set<int32_t>(created, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, matmul.sms);
#endif
  describe_epilogue(created, matmul);
  return owned;
}

void Plan::point_at(const Matmul& matmul) {
  auto point = [&](BLAS(LtMatmulDescAttributes_t) name, const Stack& tensor) {
    if (tensor.data) set(operation_.get(), name, tensor.data);
  };
  point(BLAS_ENUM(LT_MATMUL_DESC_BIAS_POINTER), matmul.bias);
  point(BLAS_ENUM(LT_MATMUL_DESC_EPILOGUE_AUX_POINTER), matmul.aux);
  point(BLAS_ENUM(LT_MATMUL_DESC_A_SCALE_POINTER), matmul.finish.scale_b);
  point(BLAS_ENUM(LT_MATMUL_DESC_B_SCALE_POINTER), matmul.finish.scale_a);
  point(BLAS_ENUM(LT_MATMUL_DESC_D_SCALE_POINTER), matmul.finish.scale_out);
#ifndef __HIP_PLATFORM_AMD__
  point(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_SCALE_POINTER, matmul.finish.scale_aux);
  point(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_AMAX_POINTER, matmul.finish.aux_amax);
#endif
}

Plan::Plan(BLAS(LtHandle_t) handle, const Matmul& matmul)
    : handle_(handle),
      operation_(operation(matmul)),
      a_(layout(matmul.a)),
      b_(layout(matmul.b)),
      c_(layout(addend(kHip, matmul))),
      out_(layout(matmul.out)) {
  if (kHip && addend(kHip, matmul).dtype != matmul.out.dtype) {
    throw Unsupported("its c has the output's type");
  }
  point_at(matmul);
  const size_t index = std::max(matmul.algorithm, 0);
  const auto found = algorithms(matmul, matmul.algorithm < 0 ? 1 : kMostAlgorithms);
  if (index >= found.size()) {
    throw Unsupported("it has " + std::to_string(found.size()) + " algorithms for that");
  }
  algorithm_ = found[index];
  if (matmul.preferred.empty()) return;
  const auto named = preferred(matmul);
  if (!named && matmul.algorithm == kNamed) throw Unsupported("it has no such algorithm for that");
  algorithm_ = named.value_or(algorithm_);
}

std::optional<BLAS(LtMatmulAlgo_t)> Plan::preferred(const Matmul& matmul) const {
#ifdef __HIP_PLATFORM_AMD__
  // By its index, also if the heuristic does not offer it.
  std::vector<int> index{-1};
  std::vector<hipblasLtMatmulHeuristicResult_t> found;
  std::sscanf(matmul.preferred.c_str(), "solution %9d", index.data());
  if (index[0] < 0 || solutions::from_indices(handle_, index, found) || found.empty()) return {};
  const Scalar alpha(matmul.finish.alpha, matmul.a.dtype);
  const Scalar beta(matmul.c.data ? matmul.finish.beta : 0, matmul.a.dtype);
  size_t bytes = 0;
  const auto status = solutions::supports(handle_, operation_.get(), &alpha, b_.get(), a_.get(),
                                          &beta, c_.get(), out_.get(), found[0].algo, bytes);
  if (status == HIPBLAS_STATUS_SUCCESS && bytes <= matmul.workspace_bytes) return found[0].algo;
#else
  for (const auto& algorithm : algorithms(matmul, kMostAlgorithms)) {
    if (name(algorithm) == matmul.preferred) return algorithm;
  }
#endif
  return {};
}

std::vector<BLAS(LtMatmulAlgo_t)> Plan::algorithms(const Matmul& matmul, int most) const {
  BLAS(LtMatmulPreference_t) preference;
  check(BLAS_CALL(LtMatmulPreferenceCreate)(&preference), "creating a preference");
  const Owned<decltype(preference)> owned(preference, BLAS_CALL(LtMatmulPreferenceDestroy));
  set<uint64_t>(preference, BLAS_ENUM(LT_MATMUL_PREF_MAX_WORKSPACE_BYTES), matmul.workspace_bytes);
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

  auto search = [&](int count) {
    std::vector<BLAS(LtMatmulHeuristicResult_t)> results(count);
    int found = 0;
    check(
        BLAS_CALL(LtMatmulAlgoGetHeuristic)(handle_, operation_.get(), b_.get(), a_.get(), c_.get(),
                                            out_.get(), preference, count, results.data(), &found),
        "the search for an algorithm");
    std::vector<BLAS(LtMatmulAlgo_t)> sound;
    for (int i = 0; i < found && static_cast<int>(sound.size()) < most; ++i) {
      if (!loses_tail(matmul.a.columns, splits_of(results[i].algo)))
        sound.push_back(results[i].algo);
    }
    return sound;
  };
  auto algorithms = search(most);
#ifndef __HIP_PLATFORM_AMD__
  if (algorithms.empty() && most < kMostAlgorithms) algorithms = search(kMostAlgorithms);
  if (algorithms.empty()) {
    set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                  CUBLASLT_REDUCTION_SCHEME_NONE);
    algorithms = search(most);
  }
#endif
  return algorithms;
}

void Plan::run(const Matmul& matmul, void* workspace, GPU(Stream_t) stream) {
  point_at(matmul);
  const Scalar alpha(matmul.finish.alpha, matmul.a.dtype);
  const Scalar beta(matmul.c.data ? matmul.finish.beta : 0, matmul.a.dtype);
  // cuBLASLt refuses a c of another type at the output's address, and hipBLASLt a null one.
  const Stack c = addend(kHip, matmul);
  check(BLAS_CALL(LtMatmul)(handle_, operation_.get(), &alpha, matmul.b.data, b_.get(),
                            matmul.a.data, a_.get(), &beta,
                            kHip || matmul.c.data || c.dtype == matmul.out.dtype ? c.data : nullptr,
                            c_.get(), matmul.out.data, out_.get(), &algorithm_, workspace,
                            matmul.workspace_bytes, stream),
        "the matmul");
}

}  // namespace grouped_gemm::blaslt
