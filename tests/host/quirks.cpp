// Exposes the workarounds for the vendors' libraries.
#include "grouped_gemm/blaslt/quirks.hpp"

using namespace grouped_gemm;
using namespace grouped_gemm::blaslt;

extern "C" int overlaps(int capability, int version) {
  return streams_may_overlap(capability, version);
}

extern "C" int internal_error_is_a_refusal(int hip) {
  return means_unsupported(hip, Status::kInternalError);
}

extern "C" int splits_for_aux(int hip, int stride) {
  Matmul matmul{};
  matmul.aux.data = &matmul;
  matmul.aux.stride = stride;
  return splits_batch(hip, matmul);
}

extern "C" int addend_bytes_beside_fp8(int hip) {
  Matmul matmul{};
  matmul.out.dtype = hip ? DType::kE4M3Fnuz : DType::kE4M3;
  return size_of(addend(hip, matmul).dtype);
}

extern "C" int loses(int depth, int splits) { return loses_tail(depth, splits); }
