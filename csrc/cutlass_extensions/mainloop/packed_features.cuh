// TmaLoader's features when they are quantised weights. They arrive packed, and UnpackingMainloop
// turns them into registers.
#pragma once

#include "cutlass_extensions/mainloop/plain_features.cuh"
#include "cutlass_extensions/quantized/weights.hpp"

namespace grouped_gemm {

template <class Config>
struct PackedFeatures {
  static constexpr int kStrips = kSlab / kStrip;  // one for each warp
  static constexpr int kPieces = Config::kStageDepth / piece_depth(Config::kWeightBits);
  static constexpr int kGroups = Config::kStageDepth / kRun;  // from the stage's first on

  // What lies in a stage in place of a slab.
  struct alignas(128) Slab {
    uint4 values[kStrips][kPieces][32];
    float scales[kStrips][kGroups][kStrip];
    int8_t zeros[kStrips][kGroups][kStrip];
  };
  static_assert(Config::kSlabs * sizeof(Slab) <= Config::kFeatureBytes);

  // Each map has the dimensions {a strip's elements, strips, matrices, 1}.
  struct Params {
    CUtensorMap values, scales, zeros;
    SlabMap slabs;
    int group_shift;
    bool has_zeros;
  };

  __device__ static int slab_bytes(const Params& params) {
    return sizeof(Slab) - (params.has_zeros ? 0 : sizeof(Slab::zeros));
  }

  __device__ static void load(const Params& params, uint64_t* barrier, char* to, const Tile& tile,
                              int k) {
    const int word = k / piece_depth(Config::kWeightBits) * (kPieceBytes / 4);
    const int scale = (k >> params.group_shift) * kStrip;
#pragma unroll
    for (int i = 0; i < Config::kSlabs; ++i) {
      Slab& slab = reinterpret_cast<Slab*>(to)[i];
      const int strip = params.slabs.feature(tile, i) / kStrip;
      auto copy = [&](const CUtensorMap& map, void* box, int x) {
        cute::SM90_TMA_LOAD_4D::copy(&map, barrier, kCacheHint, box, x, strip, tile.group, 0);
      };
      copy(params.values, slab.values, word);
      copy(params.scales, slab.scales, scale);
      if (params.has_zeros) copy(params.zeros, slab.zeros, scale);
    }
  }
};

}  // namespace grouped_gemm
