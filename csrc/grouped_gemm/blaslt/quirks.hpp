// The faults and habits of cuBLASLt and hipBLASLt that we work around, as plain host code.
#pragma once

#include "grouped_gemm/blaslt/blaslt.hpp"

namespace grouped_gemm::blaslt {

// On compute capabilities 10 and 11, cuBLASLt could give wrong results beside another kernel that
// uses tensor memory. The library of CUDA 13.2 is the first with the fix in every release.
inline bool streams_may_overlap(int capability, size_t cublaslt_version) {
  return (capability != 10 && capability != 11) || cublaslt_version >= 130300;
}

// Whether cuBLASLt would leave out a sum's last, short block if it cut the sum into that many
// parts. Its kernels for sm_90 and later do:
// https://github.com/facebookexperimental/triton/pull/2767. On the H100 a block is 128 bytes, and
// only 16-bit and FP8 operands are affected.
inline bool loses_tail(int64_t depth, int splits) {
  for (const int64_t block : {32, 64, 128}) {
    const int64_t tail = depth % block;
    if (0 < tail && tail < splits && depth / block % splits == 0) return true;
  }
  return false;
}

// Whether a status says that the library lacks what was asked for. hipBLASLt reports what it has
// not implemented as an internal error.
enum class Status { kNotSupported, kInvalidValue, kInternalError, kOther };
inline bool means_unsupported(bool hip, Status status) {
  return status == Status::kInternalError ? hip : status != Status::kOther;
}

// Whether a batch must go one matrix at a time. hipBLASLt has no batch stride for a bias, and takes
// an auxiliary tensor's stride of 0 to mean a packed batch.
inline bool splits_batch(bool hip, const Matmul& matmul) {
  return hip && (matmul.bias.stride != 0 || (matmul.aux.data && matmul.aux.stride == 0));
}

// Without a c, the library still wants one described. Beside an FP8 result, cuBLASLt wants it in 16
// bits, and hipBLASLt, as always, of the result's type. An FP8 auxiliary output needs fp16.
inline Stack addend(bool hip, const Matmul& matmul) {
  if (matmul.c.data) return matmul.c;
  Stack c = matmul.out;
  if (hip || size_of(c.dtype) > 1) return c;
  const DType usual = matmul.aux.dtype == DType::kE4M3 ? DType::kFloat16 : DType::kBFloat16;
  c.dtype = matmul.bias.data ? matmul.bias.dtype : usual;
  return c;
}

}  // namespace grouped_gemm::blaslt
