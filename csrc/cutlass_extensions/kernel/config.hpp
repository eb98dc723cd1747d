// The shape of a kernel. A launch chooses only the width of its tiles and the ring of its stages.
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
          Format format = Format::kPlain, bool Symmetric = false, class Factor_ = Element_,
          int MostColumns = 256>
struct KernelConfig {
  using Element = Element_;
  using Output = Output_;
  using Factor = Factor_;  // what the MMAs multiply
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
  // See AdapterLoader. Four bits in FP8 leave no register for it.
  static constexpr bool kAdapts =
      kRagged == Ragged::kRows && !kGatherWarps && !(kWeightBits == 4 && sizeof(Factor) == 1);
  static constexpr bool kSymmetric = Symmetric;  // the weights are known to have no zero points
  // See PackedFeatures::split.
  static constexpr bool kSplits = kWeightBits < 16 && sizeof(Output) == 4 && sizeof(Factor) == 2;
  // One consumer holds all of a tile, or else each holds one slab. Then a weight that is unpacked
  // serves more columns, and one consumer's MMAs run while the other unpacks.
  static constexpr bool kCooperates = kWeightBits < 16;
  static constexpr int kTileConsumers = kCooperates ? kConsumers : 1;
  static constexpr int kTeams = kConsumers / kTileConsumers;  // which take tiles in turn
  // With four warpgroups, ptxas gives one instruction at most 128 registers.
  static constexpr int kMaxWidth = kCooperates && !kGatherWarps ? MostColumns : kWidestTile;
  // Steps of 16 are no faster, for twice the code. A ragged depth loads its columns in whole slabs.
  static constexpr int kWidthStep = kRagged == Ragged::kRows ? 32 : kSlab;

  static constexpr int kClusterSize = 2;
  static constexpr int kBand = 12;  // column tiles that are walked together, to keep them in L2

  static_assert(kMaxWidth % kWidthStep == 0);
  GG_HOST_DEVICE static int tile_features() { return kClusterSize * kBlockFeatures; }

  // A stage has the features, and then one or more slabs of columns, each a line deep. Every stage
  // costs the same instructions to load, so packed weights under narrow tiles get deeper ones.
  static constexpr int kLineDepth = kLineBytes / sizeof(Factor);
  static constexpr int kRingBytes = 200 * 1024, kMostStages = kCooperates ? 12 : 5;
  static constexpr int kWidestDeep = 128;
  struct Ring {
    int widest = kMaxWidth, line_shift = 0, feature_bytes = kSlabs * kSlabBytes;
    int stage_bytes = feature_bytes + (widest * kLineBytes << line_shift);
    int stages = lesser(kRingBytes / stage_bytes, kMostStages);
  } chosen;  // if the consumers cooperate

  GG_HOST_DEVICE Ring ring() const { return kCooperates ? chosen : Ring{}; }
  GG_HOST_DEVICE int max_width() const { return ring().widest; }
  GG_HOST_DEVICE int lines() const { return 1 << ring().line_shift; }
  GG_HOST_DEVICE int stage_depth() const { return kLineDepth << ring().line_shift; }
  GG_HOST_DEVICE int steps(int depth) const {
    return divide_up(depth + stage_depth() - kLineDepth, kLineDepth) >> ring().line_shift;
  }

  // For tiles of up to that width. feature_bytes is a function of a stage's depth.
  template <class F>
  void choose(int widest, int most_depth, F feature_bytes) {
    constexpr int kFewestStages = 4;
    if (widest > kWidestDeep) most_depth = 0;
    for (int shift = 0; shift == 0 || kLineDepth << shift <= most_depth; ++shift) {
      const Ring deeper{widest, shift, divide_up(feature_bytes(kLineDepth << shift), 1024) * 1024};
      if (shift == 0 || deeper.stages >= kFewestStages) chosen = deeper;
    }
  }
};

}  // namespace grouped_gemm
