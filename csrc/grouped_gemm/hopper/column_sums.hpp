// The sums over a matrix's rows, for a bias gradient. It needs sm_90's clusters.
#pragma once

#include "grouped_gemm/runtime/problem.hpp"

namespace grouped_gemm::hopper {

// `out` is contiguous and has 16 bits. `matrix` has that type or fp32, and its rows are whole,
// aligned vectors of 16 bytes. The order of the sums depends only on the shape.
void column_sums(const Queue& queue, const Stack& matrix, const Stack& out);

}  // namespace grouped_gemm::hopper
