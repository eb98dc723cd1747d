// The second step of a product whose depth was split.
#pragma once

#include "grouped_gemm/runtime/problem.hpp"

namespace grouped_gemm::hopper {

// out [M, N] = the bias [N], unless that is null, plus the splits that lie side by side in the
// contiguous fp32 `parts`, in their order. The others are of one 16-bit type, and out is contiguous
// with N a multiple of 4.
void add_splits(const Queue& queue, const Stack& parts, int splits, const Stack& bias,
                const Stack& out);

}  // namespace grouped_gemm::hopper
