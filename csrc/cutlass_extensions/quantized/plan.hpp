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
  static constexpr int kWarps = 4, kStages = 3, kStrips = 2;
  static constexpr int kWarpFeatures = kStrips * kStrip;
  static constexpr int kWidestTile = 64;
  // There are two kernels. One takes narrow tiles, with two pieces of each strip in a stage. The
  // other has more registers, for tiles in steps of 16, and stages of 64 of the depth.
  static constexpr int kNarrowTile = 32, kLeastWideShift = 4;
  GG_HOST_DEVICE static constexpr int resident_blocks(bool narrow) { return narrow ? 4 : 2; }
  GG_HOST_DEVICE static constexpr int warp_depth(const Layout& layout, bool narrow) {
    return narrow ? 2 * layout.piece_depth() : 64;
  }

  // Of one warp's weights in a stage, with their scales and zero points.
  GG_HOST_DEVICE static constexpr int warp_bytes(const Layout& layout, bool narrow) {
    const int depth = warp_depth(layout, narrow);
    const int bytes = depth / layout.piece_depth() * kPieceBytes +
                      depth / layout.smallest_group * layout.group_bytes + depth / kRun * kStrip;
    return divide_up(kStrips * bytes, 32) * 32;  // so that the tokens after four start on 128
  }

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
  bool narrow = true;

  GG_HOST_DEVICE int splits() const { return 1 << split_shift; }
  GG_HOST_DEVICE int stage_depth(const Layout& layout) const {
    return splits() * warp_depth(layout, narrow);
  }
  GG_HOST_DEVICE int stage_bytes(const Layout& layout) const {
    return kWarps * warp_bytes(layout, narrow) + max_width() * stage_depth(layout) * 2;
  }

  // The epilogue then has a line of sums for each warp and token, padded against bank conflicts.
  static constexpr int kSumsLine = kWarpFeatures + 4;
  int shared_bytes(const Layout& layout) const {
    return std::max<int>(kStages * stage_bytes(layout),
                         kWarps * max_width() * kSumsLine * sizeof(float));
  }
};

struct Occupancy {
  int sms;
  int shared_bytes;  // on an SM, of which each block costs 1 KB more than it asks for

  int blocks(const WarpPlan& plan, const Layout& layout) const {
    const int fit = shared_bytes / (plan.shared_bytes(layout) + 1024);
    return sms * std::min(fit, WarpPlan::resident_blocks(plan.narrow));
  }

  // With the narrow kernel, unless that would leave a block alone on its SM.
  WarpPlan plan(int width_shift, int split_shift, const Layout& layout) const {
    const WarpPlan narrow{width_shift, split_shift};
    const bool suits =
        narrow.max_width() <= WarpPlan::kNarrowTile && blocks(narrow, layout) >= 2 * sms;
    return {suits ? width_shift : std::max(width_shift, WarpPlan::kLeastWideShift), split_shift,
            suits};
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
  WarpPlan plan = gpu.plan(WarpPlan{}.width_shift, 0, layout);
  while (plan.max_width() < std::min(wanted, WarpPlan::kWidestTile) &&
         gpu.blocks(gpu.plan(plan.width_shift + 1, 0, layout), layout) >= gpu.sms) {
    plan = gpu.plan(plan.width_shift + 1, 0, layout);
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
    const WarpPlan split = gpu.plan(plan.width_shift, plan.split_shift + 1, layout);
    if (gains(plan, split)) {
      plan = split;
    } else if (plan.max_width() > 2 * WarpPlan::kWidthStep && tiles(plan) < gpu.sms * 3 / 4) {
      plan = gpu.plan(plan.width_shift - 1, plan.split_shift, layout);
    } else {
      break;
    }
  }
  return plan;
}

}  // namespace grouped_gemm
