// Everything about a kernel that is fixed at compile time.
#pragma once

#include "cutlass_extensions/scheduler/tiling.hpp"

namespace grouped_gemm {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kLineBytes = 128;  // the span of the shared-memory swizzle
inline constexpr int kSlab = 64;        // wgmma's M, and the 16-bit elements in a line
inline constexpr int kSlabBytes = kSlab * kLineBytes;

// The first of a pair of named barriers, one for each consumer warpgroup.
enum NamedBarriers { kMmaTurn = 0, kEpilogueTurn = 2, kStaging = 4 };

// Each warpgroup has tiles of its own, and one's epilogue hides under the other's MMAs.
struct PingPong {
  static constexpr bool kPingPong = true;
  static constexpr int kMaxWidth = 192;  // 208 spills
  static constexpr int kStages = 5;
  static constexpr int kStagingBuffers = 3;
  static constexpr int kStagingRows = 32;
  static constexpr bool kSharedStaging = true;
  static constexpr int kRowStep = 16;
  static constexpr bool kEarlyPass = true;
};

// The warpgroups share one wider tile, which loads less for each FLOP but exposes the epilogue.
struct Cooperative {
  static constexpr bool kPingPong = false;
  static constexpr int kMaxWidth = 256;
  static constexpr int kStages = 4;
  static constexpr int kStagingBuffers = 4;
  static constexpr int kStagingRows = 32;
  static constexpr bool kSharedStaging = false;
  static constexpr int kRowStep = 16;
  static constexpr bool kEarlyPass = true;
};

enum class Product {
  kWeightsNK,       // ragged rows, times weights whose depth is contiguous
  kWeightsKN,       // ragged rows, times weights whose features are contiguous
  kWeightGradient,  // ragged depth
};

template <class Element_, class Output_, Product product, class Schedule>
struct KernelConfig : Schedule {
  using Element = Element_;
  using Output = Output_;
  static_assert(sizeof(Element) * kSlab == kLineBytes);

  static constexpr Ragged kRagged =
      product == Product::kWeightGradient ? Ragged::kDepth : Ragged::kRows;
  static constexpr bool kDepthMajorFeatures = product == Product::kWeightsNK;

  static constexpr int kClusterSize = 2;
  static constexpr int kBlockFeatures = 128;
  static constexpr int kClusterFeatures = kClusterSize * kBlockFeatures;
  static constexpr int kStageDepth = kSlab;

  // A ragged depth loads its columns in whole slabs.
  static constexpr int kColumnUnit = kRagged == Ragged::kRows ? 32 : kSlab;
  static constexpr int kWidthStep = kRagged == Ragged::kRows ? Schedule::kRowStep : kSlab;

  static constexpr int kConsumers = 2;
  static constexpr int kConsumersPerTile = Schedule::kPingPong ? 1 : kConsumers;
  static constexpr int kWarpsPerTile = 4 * kConsumersPerTile;
  static constexpr int kSlabs = kBlockFeatures / kSlab / kConsumersPerTile;  // per warpgroup
};

}  // namespace grouped_gemm
