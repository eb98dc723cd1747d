// TMA coordinates of one group's matrix. Every tensor map has four dimensions, columns first, and
// TMA's own bounds check loads zeros and drops stores past the group's last row.
#pragma once

#include "cutlass_extensions/scheduler/tiling.hpp"

namespace grouped_gemm {

inline constexpr int kMaxRaggedRows = 1 << 30;

// Row i of the matrix is at (column, row + i, z, w).
struct Window {
  int row, z, w;

  // A matrix of a stack, whose map has the dimensions {columns, rows, groups, 1}.
  GG_HOST_DEVICE static Window stacked(const Tile& tile) { return {0, tile.group, 0}; }

  // A run of a matrix's rows, after Triton's ragged descriptors. With R = kMaxRaggedRows and a row
  // stride of s bytes, the map has the dimensions {columns, R, rows + 1, R + 1} and the strides
  // {s, s, 2^35 - s}. The terms sum to (start + i) * s modulo 2^64, and i >= size is out of bounds.
  GG_HOST_DEVICE static Window ragged(const Tile& tile) {
    return {kMaxRaggedRows - tile.size, tile.start + tile.size, kMaxRaggedRows};
  }
};

}  // namespace grouped_gemm
