// The kernel's shape for FP8 MMAs, and TmaLoader's features for it: packed FP8 weights.
#pragma once

#include <cutlass/float8.h>

#include "cutlass_extensions/fp8/recipe.hpp"
#include "cutlass_extensions/mainloop/plain_features.cuh"

namespace grouped_gemm::fp8 {

// Element is the type of the bias and of an epilogue's tensors. With Blocks, the weights have a
// scale for each stage, and without it one for all of the depth.
template <class Element, class Output, bool Blocks, Operand gathered = Operand::kNone>
struct Config : KernelConfig<Element, Output, Product::kWeightsNK, gathered> {
  using Factor = cutlass::float_e4m3_t;
  static constexpr bool kBlocks = Blocks;
  static constexpr int kStageDepth = kLineBytes;
  static_assert(kStageDepth == kBlock);
  static constexpr int kMaxWidth = gathered == Operand::kNone ? kWidestTile : 160;  // or it spills
  GG_HOST_DEVICE static int max_width() { return kMaxWidth; }

  static constexpr int kFeatureBytes = Config::kSlabs * kSlabBytes + Blocks * 1024;
  static constexpr int kStages = 200 * 1024 / (kFeatureBytes + kMaxWidth * kLineBytes);
};

template <class Config>
struct Features {
  static constexpr int kRuns = Config::kStageDepth / kRun;

  // What lies in a stage.
  struct Stage {
    char values[Config::kSlabs][kRuns][kSlab][kRun];
    float scales[Config::kSlabs][kSlab];  // only with blocks
  };
  static constexpr int kBytes = sizeof(Stage) - (Config::kBlocks ? 0 : sizeof(Stage::scales));
  static_assert(kBytes <= Config::kFeatureBytes);

  struct Params {
    CUtensorMap values;  // {a strip's run, strips, runs, matrices}
    CUtensorMap scales;  // {a strip's scales, strips, matrices, 1}
    SlabMap slabs;
    QuantizedWeights weights;
    const float* row_scales;
  };

  __device__ static int slab_bytes(const Params&) { return kBytes / Config::kSlabs; }

  __device__ static void load(const Params& params, uint64_t* barrier, char* to, const Tile& tile,
                              int k) {
    Stage& stage = *reinterpret_cast<Stage*>(to);
#pragma unroll
    for (int i = 0; i < Config::kSlabs; ++i) {
      const int strip = params.slabs.feature(tile, i) / kStrip;
      cute::SM90_TMA_LOAD_4D::copy(&params.values, barrier, kCacheHint, stage.values[i], 0, strip,
                                   k / kRun, tile.group);
      if constexpr (Config::kBlocks) {
        cute::SM90_TMA_LOAD_4D::copy(&params.scales, barrier, kCacheHint, stage.scales[i],
                                     k / kBlock * kStrip, strip, tile.group, 0);
      }
    }
  }
};

}  // namespace grouped_gemm::fp8
