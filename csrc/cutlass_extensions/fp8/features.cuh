// The kernel's shape for FP8 MMAs, and TmaLoader's features for it: packed FP8 weights.
#pragma once

#include "cutlass_extensions/fp8/recipe.hpp"
#include "cutlass_extensions/mainloop/plain_features.cuh"

namespace grouped_gemm::fp8 {

// Element is the type of the bias and of an epilogue's tensors. With Blocks, the weights have a
// scale for each stage, and without it one for all of the depth.
template <class Element, class Output, bool Blocks>
struct Config : KernelConfig<Element, Output, Product::kWeightsNK, Operand::kNone, Format::kFp8> {
  static constexpr bool kBlocks = Blocks;
  static constexpr int kStageDepth = kLineBytes;
  static_assert(kStageDepth == kBlock);
  static constexpr int kMaxWidth = 160;  // a stage of the weights takes registers too
  GG_HOST_DEVICE static int max_width() { return kMaxWidth; }

  static constexpr int kFeatureBytes = Config::kSlabs * kSlabBytes + Blocks * 1024;
  static constexpr int kStages = 200 * 1024 / (kFeatureBytes + kMaxWidth * kLineBytes);
};

template <class Config>
struct Features {
  static constexpr int kStrips = kSlab / kStrip;  // one for each warp
  static constexpr int kPieces = Config::kStageDepth / layout_of(Format::kFp8).piece_depth();
  // A box is at most 256 elements wide, so the map of the values has elements of this size.
  static constexpr int kWordBytes = 8;

  // What lies in a stage. A piece is one MMA's operand A.
  struct Stage {
    uint4 values[Config::kSlabs][kStrips][kPieces][32];
    float scales[Config::kSlabs][kStrips][kStrip];  // only with blocks
  };
  static constexpr int kBytes = sizeof(Stage) - (Config::kBlocks ? 0 : sizeof(Stage::scales));
  static_assert(kBytes <= Config::kFeatureBytes);

  // Each map has the dimensions {a strip's elements, strips, matrices, 1}.
  struct Params {
    CUtensorMap values, scales;
    SlabMap slabs;
    QuantizedWeights weights;
    const float* row_scales;
  };

  __device__ static int slab_bytes(const Params&) { return kBytes / Config::kSlabs; }

  __device__ static void load(const Params& params, uint64_t* barrier, char* to, const Tile& tile,
                              int k) {
    Stage& stage = *reinterpret_cast<Stage*>(to);
    const int step = k / Config::kStageDepth;
#pragma unroll
    for (int i = 0; i < Config::kSlabs; ++i) {
      const int strip = params.slabs.feature(tile, i) / kStrip;
      auto copy = [&](const CUtensorMap& map, void* box, int x) {
        cute::SM90_TMA_LOAD_4D::copy(&map, barrier, kCacheHint, box, x, strip, tile.group, 0);
      };
      copy(params.values, stage.values[i], step * (kPieces * kPieceBytes / kWordBytes));
      if constexpr (Config::kBlocks) copy(params.scales, stage.scales[i], step * kStrip);
    }
  }
};

}  // namespace grouped_gemm::fp8
