// The shape of a block of the warp-level kernel for quantised weights, and its choice. Plain C++.
#pragma once

#include <algorithm>
#include <cmath>

#include "cutlass_extensions/quantized/weights.hpp"
#include "cutlass_extensions/scheduler/tiling.hpp"

namespace grouped_gemm {

// Each of a block's four warps multiplies two strips by all of the tile's tokens. The warps lie
// side by side along the features, or `splits` of them share those strips and take turns along the
// depth.
struct WarpPlan {
  static constexpr int kWarps = 4, kStages = 3, kStrips = 2, kPieces = 2;
  static constexpr int kWarpFeatures = kStrips * kStrip;
  static constexpr int kWidestTile = 64;
  static constexpr int kNarrowTile = 32;  // wider ones have a kernel with more registers
  GG_HOST_DEVICE static constexpr int resident_blocks(int width) {
    return width <= kNarrowTile ? 4 : 2;
  }

  // One warp's weights in a stage, with room for the scales and zero points of any format.
  static constexpr int kRuns = kPieces * layout_of(Format::kInt4).piece_depth() / kRun;
  struct Weights {
    char values[kStrips][kPieces][kPieceBytes];
    char scales[kStrips][kRuns * layout_of(Format::kInt4).group_bytes];
    int8_t zeros[kStrips][kRuns][kStrip];
  };

  // For Tiling.
  static constexpr Ragged kRagged = Ragged::kRows;
  static constexpr int kWidthStep = 8, kBand = 16;
  GG_HOST_DEVICE int max_width() const { return 1 << width_shift; }
  GG_HOST_DEVICE int tile_features() const { return 1 << (kFeatureShift - split_shift); }
  static constexpr int kFeatureShift = 7;
  static_assert(kWarps * kWarpFeatures == 1 << kFeatureShift);

  // Powers of two, because each block would otherwise spend microseconds on divisions.
  int width_shift = 3;  // 8, 16, 32 or 64
  int split_shift = 0;  // 1, 2 or 4

  GG_HOST_DEVICE int splits() const { return 1 << split_shift; }
  GG_HOST_DEVICE int stage_depth(const Layout& layout) const {
    return splits() * kPieces * layout.piece_depth();
  }
  GG_HOST_DEVICE int stage_bytes(const Layout& layout) const {
    return kWarps * sizeof(Weights) + max_width() * stage_depth(layout) * 2;
  }
  int shared_bytes(const Layout& layout) const { return kStages * stage_bytes(layout); }
};

struct Occupancy {
  int sms;
  int shared_bytes;  // on an SM, of which each block costs 1 KB more than it asks for

  int blocks(const WarpPlan& plan, const Layout& layout) const {
    const int fit = shared_bytes / (plan.shared_bytes(layout) + 1024);
    return sms * std::min(fit, WarpPlan::resident_blocks(plan.max_width()));
  }
};

// The sizes are on the GPU, so this goes by their mean. A split changes the order of the sums.
inline WarpPlan plan_warps(const Extents& shape, const Layout& layout, const Occupancy& gpu,
                           bool may_split) {
  const int busy = std::max(std::min(shape.groups, shape.rows), 1);
  const int mean = divide_up(shape.rows, busy);
  // A group that is wider than a tile unpacks its weights twice, so uneven ones get some room.
  const int spread = shape.groups == 1 ? 0 : std::ceil(3 * std::sqrt(mean));
  const int wanted = std::min(shape.rows, mean + spread);
  WarpPlan plan;
  while (plan.max_width() < std::min(wanted, WarpPlan::kWidestTile) &&
         gpu.blocks({plan.width_shift + 1, 0}, layout) >= gpu.sms) {
    ++plan.width_shift;
  }

  auto tiles = [&](const WarpPlan& p) {
    return 1LL * busy * divide_up(mean, p.max_width()) *
           divide_up(shape.features, p.tile_features());
  };
  // Splitting makes more tiles: to fill one wave, or to even out the last of a few long ones.
  auto gains = [&](const WarpPlan& p, const WarpPlan& split) {
    const int steps = shape.shared / split.stage_depth(layout), wave = gpu.blocks(split, layout);
    if (!may_split || split.splits() > WarpPlan::kWarps || wave < 2 * gpu.sms) return false;
    if (tiles(split) <= wave) return steps >= (tiles(p) < gpu.sms * 3 / 2 ? 2 : 8);
    return wave == gpu.blocks(p, layout) && tiles(p) > wave && tiles(p) < 4 * wave && steps >= 10;
  };
  while (true) {
    if (const WarpPlan split{plan.width_shift, plan.split_shift + 1}; gains(plan, split)) {
      plan = split;
    } else if (plan.max_width() > 2 * WarpPlan::kWidthStep && tiles(plan) < gpu.sms * 3 / 4) {
      --plan.width_shift;
    } else {
      break;
    }
  }
  return plan;
}

}  // namespace grouped_gemm
