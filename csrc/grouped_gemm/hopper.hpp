// The `hopper` back end. Each element type compiles in a file of its own, in parallel.
#pragma once

#include "grouped_gemm/problem.hpp"

namespace grouped_gemm::hopper {

void gmm_bf16(const Problem& problem);
void gmm_fp16(const Problem& problem);

// All tensors are on the device and addressable by TMA; b may be transposed unless trans_a.
// The scratch holds one int.
inline void gmm(const Problem& problem) {
  (problem.a.dtype == DType::kBFloat16 ? gmm_bf16 : gmm_fp16)(problem);
}

}  // namespace grouped_gemm::hopper
