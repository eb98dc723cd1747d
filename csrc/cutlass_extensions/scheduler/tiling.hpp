// How one group's output is cut into tiles, and in which order. Plain C++, so the host can test it.
//
// The kernel computes the transposed product. The output's contiguous dimension (its "features")
// lies on wgmma's M, which is fixed. Its other dimension (the tile's "columns") lies on wgmma's N,
// which each tile chooses, so a group pays for little more than the rows that it has.
#pragma once

#include <algorithm>
#include <climits>
#include <cmath>

#include "cutlass_extensions/host_device.hpp"

namespace grouped_gemm {

// Which dimension of the product the group sizes divide.
enum class Ragged {
  kRows,   // out[rows of g] = a[rows of g] @ b[g]
  kDepth,  // out[g] = a[rows of g]^T @ b[rows of g]
};

struct Tile {
  int group;    // past the last expert for unused rows
  int start;    // the group's first row
  int size;     // the group's row count
  int feature;  // the first feature
  int column;   // the first column, counted within the group
  int width;    // columns, rounded up to a width that the kernel has; 0 marks the end of the work
  int depth;    // the length of the reduction; 0 gives a tile of zeros
  int step;     // where the tile's first stage lies in the cluster's pipeline
};

// What one block of a cluster computes of a tile: this many slabs from `feature` on.
struct Part : Tile {
  int slabs;
  int skipped = 0;  // of a stage's columns, which come before this block's
};

// How the blocks share a last tile that one of them would cover. An epilogue that works on whole
// rows needs both slabs.
enum class Halves { kNone, kBySlab, kByColumns };

struct Extents {
  int groups;
  int rows;      // of the ragged operands, unused rows included
  int features;  // of the output
  int shared;    // what all groups have in common: the depth (kRows) or the columns (kDepth)
  bool skip_zero_tiles;  // the output accumulates, or its unused rows stay unwritten
  int gaps = 1;          // runs of unused rows
};

// Shape gives kRagged, kWidthStep, kBand, max_width() and tile_features(): see KernelConfig.
template <class Shape>
struct Tiling : Extents {
  Shape shape = {};
  unsigned mean = groups ? rows / groups + 1 : 1;  // just over the groups' mean size

  static constexpr bool kRaggedRows = Shape::kRagged == Ragged::kRows;

  // Each gap is one more group, of depth 0, so that the same kernel zeroes it.
  GG_HOST_DEVICE int tiled_groups() const {
    return groups + (kRaggedRows && !skip_zero_tiles ? gaps : 0);
  }

  // With a ragged depth, a long tile must not be left for the end. So the groups are walked several
  // times: first for those of over 8 times the mean size, then 3 times, then the mean, then the
  // rest.
  static constexpr int kSweeps = kRaggedRows ? 1 : 4;
  GG_HOST_DEVICE int sweep_of(unsigned size) const {
    return (size / 8 < mean) + (size / 3 < mean) + (size < mean);
  }

  GG_HOST_DEVICE unsigned count(int size, int sweep = 0) const {
    const bool skips = !kRaggedRows && ((skip_zero_tiles && size == 0) || sweep_of(size) != sweep);
    return (skips ? 0u : divide_up(columns(size), shape.max_width())) * feature_tiles();
  }

  // No choice of sizes gives more tiles than this.
  long long most_tiles() const {
    const int begun = lesser(rows, tiled_groups());  // each by its first row
    long long column_tiles = kRaggedRows ? begun + (rows - begun) / shape.max_width()
                                         : 1LL * groups * divide_up(shared, shape.max_width());
    return column_tiles * feature_tiles();
  }

  // At most two for each cluster of two blocks, which need no counter to be dealt out.
  bool has_few_tiles(int sms) const { return most_tiles() <= sms; }

  // For one group of ragged rows: the limit on a tile's width with which its waves take least time.
  int best_width(int clusters) const {
    constexpr int kFixedCost = 64;  // of a tile, in columns
    int best = Shape::kMaxWidth;
    long long least = LLONG_MAX;
    for (int width = best; width >= kFixedCost; width -= Shape::kWidthStep) {
      const long long tiles = 1LL * divide_up(rows, width) * feature_tiles();
      const long long time = (tiles + clusters - 1) / clusters * (width + kFixedCost);
      if (time < least) least = time, best = width;
    }
    return best;
  }

  // For several groups: a limit that few of them pass, if their sizes differ by chance. It is no
  // lower, since each tile reads its weights anew.
  int likely_width() const {
    const double each = divide_up(rows, std::max(lesser(groups, rows), 1));
    const int units = std::ceil((1.6 * each + 3 * std::sqrt(each)) / Shape::kWidthStep);
    return std::clamp(units, 1, Shape::kMaxWidth / Shape::kWidthStep) * Shape::kWidthStep;
  }

  // Tile `index` of the group's count(size).
  GG_HOST_DEVICE Tile tile(int group, int start, int size, int index) const {
    int depth = kRaggedRows ? (group < groups ? shared : 0) : size;
    int column_tiles = divide_up(columns(size), shape.max_width());
    int units = divide_up(columns(size), Shape::kWidthStep);
    if (column_tiles == 1) {  // as below, less the divisions, for which a short kernel would wait
      return {group, start, size, index * shape.tile_features(), 0, units * Shape::kWidthStep,
              depth, 0};
    }

    // Bands of about equal height. Every other one runs backwards, from the features still in L2.
    int full_height = divide_up(column_tiles, divide_up(column_tiles, Shape::kBand));
    int band_index = index / (full_height * feature_tiles());
    int in_band = index - band_index * full_height * feature_tiles();
    int height = lesser(full_height, column_tiles - band_index * full_height);
    int feature_tile = in_band / height;
    int column_tile = band_index * full_height + in_band - feature_tile * height;
    if (band_index % 2) feature_tile = feature_tiles() - 1 - feature_tile;

    // The columns are shared evenly among the fewest tiles.
    int each = units / column_tiles;
    int extra = units - each * column_tiles;
    int column = (column_tile * each + lesser(column_tile, extra)) * Shape::kWidthStep;
    int width = (each + (column_tile < extra)) * Shape::kWidthStep;
    return {group, start, size, feature_tile * shape.tile_features(), column, width, depth, 0};
  }

  // How many of its group's tiles lie above this one, for ragged rows. The wider ones come first.
  GG_HOST_DEVICE static int column_tile(const Tile& tile) {
    const int count = divide_up(tile.size, Shape::kMaxWidth);
    const int end = divide_up(tile.size, Shape::kWidthStep) * Shape::kWidthStep;
    return tile.width * count > end ? tile.column / tile.width
                                    : count - (end - tile.column) / tile.width;
  }

 private:
  GG_HOST_DEVICE int columns(int size) const { return kRaggedRows ? size : shared; }
  GG_HOST_DEVICE int feature_tiles() const { return divide_up(features, shape.tile_features()); }
};

}  // namespace grouped_gemm
