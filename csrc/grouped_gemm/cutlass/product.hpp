// The `cutlass` back end: CUTLASS's grouped kernel for sm_80, its arguments filled on the device.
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

// Each element type compiles in a file of its own, in parallel.
void launch_bf16(const Problem& problem, const Gather& gather, const Arguments& arguments);
void launch_fp16(const Problem& problem, const Gather& gather, const Arguments& arguments);

// Lines start on 16 bytes, K and N are multiples of 8, and b may be transposed unless trans_a. A
// bias has out's type and does not come with accumulate. The scratch holds ProblemList::bytes().
// A gather needs an output of the inputs' type.
void gmm(const Problem& problem, const Gather& gather);

}  // namespace grouped_gemm::sm80
