// TMA tensor maps in the two forms that cutlass_extensions/window.hpp addresses. A box is
// `box_rows` swizzled lines of 128 bytes. Columns are contiguous, and all else is 16-byte aligned.
#pragma once

#include <cuda.h>

#include "grouped_gemm/runtime/problem.hpp"

namespace grouped_gemm {

CUtensorMap stacked_map(const Stack& stack, int box_rows);
CUtensorMap ragged_map(const Stack& matrix, int box_rows);

// Like stacked_map, with boxes of any width that arrive as they are.
CUtensorMap unswizzled_map(const Stack& stack, int box_columns, int box_rows);

// Over packed values [matrices, strips, words], as {a strip's run, strips, runs, matrices}.
CUtensorMap runs_map(const Stack& values, int box_strips, int box_runs);

}  // namespace grouped_gemm
