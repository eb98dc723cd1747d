// The `cutlass` back end: CUTLASS's grouped kernel, its arguments filled on the device.
#pragma once

#include "grouped_gemm/cutlass/plan.hpp"

namespace grouped_gemm::sm80 {

// The arrays that CUTLASS reads, in the scratch. `c` is the bias, or the output to accumulate.
struct Arguments {
  int count;
  int (*shapes)[3];
  void **a, **b, **c, **d;
  int64_t *lda, *ldb, *ldc, *ldd;
};

// Each compiles in a file of its own, in parallel. The first three need sm_80, and only the first
// two gather. The last is for fp16 on sm_75.
using Launch = void(const Problem& problem, const Gather& gather, const Arguments& arguments);
Launch launch_bf16, launch_fp16, launch_tf32, launch_fp32, launch_turing;

// Lines start on 16 bytes, K and N are whole vectors, and b may be transposed unless trans_a. A
// bias has out's type and does not come with accumulate. The scratch holds ProblemList::bytes().
// A gather needs an output of the inputs' type.
void gmm(const Problem& problem, const Gather& gather, Launch* launch);

}  // namespace grouped_gemm::sm80
