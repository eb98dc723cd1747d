// Everything about a kernel that is fixed at compile time.
#pragma once

#include "cutlass_extensions/quantized/weights.hpp"
#include "cutlass_extensions/scheduler/tiling.hpp"

namespace grouped_gemm {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = 32 * kWarpgroupWarps;
inline constexpr int kLineBytes = 128;  // the span of the shared-memory swizzle
inline constexpr int kSlab = 64;        // wgmma's M, and the 16-bit elements in a line
inline constexpr int kSlabBytes = kSlab * kLineBytes;
inline constexpr int kWidestTile = 192;  // columns, with both slabs in one warpgroup; 208 spills
inline constexpr int kConsumers = 2;     // warpgroups

// Where byte `byte` of line `line` lies in a swizzled slab.
GG_HOST_DEVICE int swizzled(int line, int byte) {
  return line * kLineBytes + (byte ^ (line % 8 * 16));
}

// The first of a pair of named barriers, one for each consumer.
enum NamedBarriers { kMmaTurn = 0, kEpilogueTurn = 2, kStaging = 4 };

enum class Product {
  kWeightsNK,       // ragged rows, times weights whose depth is contiguous
  kWeightsKN,       // ragged rows, times weights whose features are contiguous
  kWeightGradient,  // ragged depth
};

enum class Operand { kNone, kFeatures, kColumns };

template <class Element_, class Output_, Product product, Operand gathered = Operand::kNone,
          Format format = Format::kPlain, bool Symmetric = false>
struct KernelConfig {
  using Element = Element_;
  using Output = Output_;
  using Factor = Element;  // what the MMAs multiply
  static_assert(sizeof(Element) * kSlab == kLineBytes);

  static constexpr Ragged kRagged =
      product == Product::kWeightGradient ? Ragged::kDepth : Ragged::kRows;
  static constexpr bool kDepthMajorFeatures = product == Product::kWeightsNK;
  static constexpr Operand kGathered = gathered;
  static constexpr int kGatherWarps = gathered == Operand::kNone ? 0 : kWarpgroupWarps;
  static_assert(gathered != Operand::kFeatures || kRagged == Ragged::kDepth);

  // A block's tile.
  static constexpr int kSlabs = 2;
  static constexpr int kBlockFeatures = kSlabs * kSlab;
  static constexpr Format kFormat = format;
  static constexpr int kWeightBits = layout_of(format).bits;
  static constexpr bool kSymmetric = Symmetric;  // the weights are known to have no zero points
  // See PackedFeatures::split.
  static constexpr bool kSplits = kWeightBits < 16 && sizeof(Output) == 4;
  // One consumer holds all of a tile, or else each holds one slab. Then a weight that is unpacked
  // serves more columns, and one consumer's MMAs run while the other unpacks.
  static constexpr bool kCooperates = kWeightBits < 16;
  static constexpr int kTileConsumers = kCooperates ? kConsumers : 1;
  static constexpr int kTeams = kConsumers / kTileConsumers;  // which take tiles in turn
  // With four warpgroups, ptxas gives one instruction at most 128 registers.
  static constexpr int kMaxWidth = kCooperates && !kGatherWarps ? 256 : kWidestTile;
  // Steps of 16 are no faster, for twice the code. A ragged depth loads its columns in whole slabs.
  static constexpr int kWidthStep = kRagged == Ragged::kRows ? 32 : kSlab;

  static constexpr int kClusterSize = 2;
  static constexpr int kBand = 12;  // column tiles that are walked together, to keep them in L2

  static_assert(kMaxWidth % kWidthStep == 0);
  static constexpr bool kNarrows = kMaxWidth > kWidestTile;  // a launch may lower `widest`
  int widest = kMaxWidth;
  GG_HOST_DEVICE int max_width() const { return kNarrows ? widest : kMaxWidth; }
  GG_HOST_DEVICE static int tile_features() { return kClusterSize * kBlockFeatures; }

  static constexpr int kStageDepth = kSlab;
  // Packed weights come with their scales.
  static constexpr int kFeatureBytes =
      kBlockFeatures * kStageDepth * kWeightBits / 8 + (kWeightBits < 16) * 2048;
  static constexpr int kStages = 200 * 1024 / (kFeatureBytes + kMaxWidth * kLineBytes);
};

}  // namespace grouped_gemm
