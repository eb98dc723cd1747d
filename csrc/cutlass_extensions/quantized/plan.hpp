// The shape of a block of the warp-level kernel for quantised weights, and its choice. Plain C++.
#pragma once

#include <algorithm>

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

  // One warp's weights in a stage, with a scale and a zero point for each run of them.
  static constexpr int kRuns = kPieces * piece_depth(4) / kRun;
  struct Weights {
    char values[kStrips][kPieces][kPieceBytes];
    float scales[kStrips][kRuns][kStrip];
    int8_t zeros[kStrips][kRuns][kStrip];
  };

  // For Tiling.
  static constexpr Ragged kRagged = Ragged::kRows;
  static constexpr int kWidthStep = 8, kBand = 16;
  GG_HOST_DEVICE int max_width() const { return width; }
  GG_HOST_DEVICE int tile_features() const { return kWarps / splits * kWarpFeatures; }

  int width;   // 8, 16, 32 or 64
  int splits;  // 1, 2 or 4

  GG_HOST_DEVICE int stage_depth(int bits) const { return splits * kPieces * piece_depth(bits); }
  GG_HOST_DEVICE int stage_bytes(int bits) const {
    return kWarps * sizeof(Weights) + width * stage_depth(bits) * 2;
  }
  int shared_bytes(int bits) const { return kStages * stage_bytes(bits); }
};

struct Occupancy {
  int sms;
  int shared_bytes;  // on an SM, of which each block costs 1 KB more than it asks for

  int blocks(const WarpPlan& plan, int bits) const {
    const int fit = shared_bytes / (plan.shared_bytes(bits) + 1024);
    return sms * std::min(fit, WarpPlan::resident_blocks(plan.width));
  }
};

// The sizes are on the GPU, so this goes by their mean.
inline WarpPlan plan_warps(const Extents& shape, int bits, const Occupancy& gpu) {
  const int busy = std::max(std::min(shape.groups, shape.rows), 1);
  const int mean = divide_up(shape.rows, busy);
  // A group that is wider than a tile unpacks its weights twice, so uneven ones get some room.
  const int wanted = shape.groups == 1 ? mean : std::min(shape.rows, mean + mean / 2);
  WarpPlan plan{WarpPlan::kWidthStep, 1};
  while (plan.width < std::min(wanted, WarpPlan::kWidestTile) &&
         gpu.blocks({2 * plan.width, 1}, bits) >= gpu.sms) {
    plan.width *= 2;
  }

  // Smaller tiles make more of them, until the GPU is full.
  auto tiles = [&](const WarpPlan& p) {
    return 1LL * busy * divide_up(mean, p.width) * divide_up(shape.features, p.tile_features());
  };
  while (tiles(plan) < gpu.blocks(plan, bits)) {
    const WarpPlan split{plan.width, 2 * plan.splits};
    const bool fits = split.splits <= WarpPlan::kWarps && gpu.blocks(split, bits) >= 2 * gpu.sms;
    if (fits && shape.shared >= 2 * split.stage_depth(bits)) {
      plan = split;
    } else if (plan.width > 2 * WarpPlan::kWidthStep && tiles(plan) < gpu.sms) {
      plan.width /= 2;
    } else {
      break;
    }
  }
  return plan;
}

}  // namespace grouped_gemm
