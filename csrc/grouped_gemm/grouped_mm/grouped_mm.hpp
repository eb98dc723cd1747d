// What the `grouped_mm` back end adds to torch's op, which checks no sizes and leaves gaps.
#pragma once

#include "grouped_gemm/runtime/problem.hpp"

namespace grouped_gemm::grouped_mm {

// Checks the sizes, and writes each group's end to the scratch as an int.
void find_ends(const Problem& problem);

// Zeroes the unused rows, or with trans_a the matrices of empty groups. The scratch holds the ends,
// and out is contiguous with rows of a multiple of 16 bytes.
void zero_gaps(const Problem& problem);

}  // namespace grouped_gemm::grouped_mm
