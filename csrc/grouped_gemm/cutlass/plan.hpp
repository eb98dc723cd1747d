// The `cutlass` back end's choices: its tile, and the list of problems. Plain C++.
#pragma once

#include <algorithm>
#include <cstddef>

#include "grouped_gemm/runtime/problem.hpp"

namespace grouped_gemm::sm80 {

struct TileShape {
  int rows, columns, depth, stages;

  constexpr int shared_bytes() const { return (rows + columns) * depth * stages * 2; }
};

// Eight warps of 64 by 64, in 96 KB. That fits the 99 KB that sm_86, sm_89 and sm_120 allow, and on
// an H100, which has the room, two blocks of 128 by 128 by 64 are no faster.
inline constexpr TileShape kTile{128, 256, 32, 4};

// CUTLASS walks a problem's tiles row by row, so a wide one would stream all of b through L2 for
// each row of tiles. Each group's columns are therefore cut into bands, as problems of their own.
struct ProblemList {
  static constexpr int kBandColumns = 2048, kColumnUnit = kTile.columns, kMostProblems = 1 << 16;
  // A shape of three ints, padded, then four pointers and four strides.
  static constexpr size_t kBytesEach = 16 + 8 * 8;

  int groups;  // and the gaps that are to be zeroed
  int band_columns, bands;

  ProblemList(int groups, int columns) : groups(groups) {
    const int wanted = std::clamp(kMostProblems / groups, 1, divide_up(columns, kBandColumns));
    band_columns = divide_up(divide_up(columns, wanted), kColumnUnit) * kColumnUnit;
    bands = divide_up(columns, band_columns);
  }

  explicit ProblemList(const Problem& of)
      : ProblemList(of.groups() + (of.trans_a || of.skips_zeros() ? 0 : of.gaps()),
                    of.out.columns) {}

  GG_HOST_DEVICE int count() const { return groups * bands; }
  size_t bytes() const { return count() * kBytesEach; }
};

}  // namespace grouped_gemm::sm80
