// The kernel's shape for FP8 MMAs, and TmaLoader's features for it: packed FP8 weights.
#pragma once

#include <cutlass/float8.h>

#include "cutlass_extensions/fp8/recipe.hpp"
#include "cutlass_extensions/mainloop/plain_features.cuh"

namespace grouped_gemm::fp8 {

// Element is the type of the bias and of an epilogue's tensors. With Spans, the rows have a scale
// for each 128 of the depth, and without it one for all.
template <class Element, class Output, Format format, Operand gathered = Operand::kNone,
          bool Spans = false>
struct Config : KernelConfig<Element, Output, Product::kWeightsNK, gathered, format, false,
                             cutlass::float_e4m3_t, Spans ? kWidestTile : 256> {
  static_assert(Config::kLineDepth == kBlock);
  static constexpr bool kSpans = Spans;
  // A wider tile is multiplied in halves, since each has a second accumulator.
  static constexpr int kWidestPart = Spans || format != Format::kFp8 ? 128
                                     : Config::kGatherWarps          ? 160
                                                                     : 192;
};

// Features whose parameters also have the rows' scales, by sorted row.
template <class Features>
struct WithRowScales : Features {
  struct Params : Features::Params {
    const float* row_scales;
    int row_stride;
  };
};

template <class Config>
struct Features {
  static constexpr int kRuns = kBlock / kRun;

  // What lies in a stage.
  struct Stage {
    char values[Config::kSlabs][kRuns][kSlab][kRun];
    float scales[Config::kSlabs][kSlab];
  };

  struct Params {
    CUtensorMap values;  // {a strip's run, strips, runs, matrices}
    CUtensorMap scales;  // {a strip's scales, strips, matrices, 1}
    SlabMap slabs;
    int group_shift;
  };

  // A consumer's slab in a stage's features.
  struct Strip {
    int slab;
    // The shuffle tells the compiler that it is uniform, as wgmma's descriptors must be.
    __device__ Strip(const Params&, int own) : slab(__shfl_sync(~0u, own, 0)) {}
  };

  __device__ static int slab_bytes(const Params&) { return sizeof(Stage) / Config::kSlabs; }

  template <class Barrier>
  __device__ static void load(const Params& params, Barrier barrier, char* to, const Tile& tile,
                              int k) {
    Stage& stage = *reinterpret_cast<Stage*>(to);
#pragma unroll
    for (int i = 0; i < Config::kSlabs; ++i) {
      const int strip = params.slabs.feature(tile, i) / kStrip;
      load_box(params.values, barrier, stage.values[i], 0, strip, k / kRun, tile.group);
      load_box(params.scales, barrier, stage.scales[i], (k >> params.group_shift) * kStrip, strip,
               tile.group, 0);
    }
  }
};

}  // namespace grouped_gemm::fp8
