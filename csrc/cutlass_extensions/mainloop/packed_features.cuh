// TmaLoader's features when they are quantised weights. They arrive packed, and UnpackingMainloop
// turns them into registers.
#pragma once

#include "cutlass_extensions/mainloop/plain_features.cuh"
#include "cutlass_extensions/quantized/unpack.cuh"

namespace grouped_gemm {

template <class Config>
struct PackedFeatures {
  using Unpack = Unpacker<typename Config::Element, Config::kFormat>;
  static constexpr int kStrips = kSlab / kStrip;  // one for each warp
  static constexpr int kPieces = Config::kStageDepth / Unpack::kPieceDepth;
  static constexpr int kGroups =
      Config::kStageDepth / Unpack::kSmallestGroup;  // from the stage's first on

  // What lies in a stage in place of a slab.
  struct alignas(128) Slab {
    uint4 values[kStrips][kPieces][32];
    char scales[kStrips][kGroups][Unpack::kGroupBytes];
    int8_t zeros[kStrips][kGroups][kStrip];
  };
  static_assert(Config::kSlabs * sizeof(Slab) <= Config::kFeatureBytes);

  // Each map has the dimensions {a strip's elements, strips, matrices, 1}.
  struct Params {
    CUtensorMap values, scales, zeros;
    SlabMap slabs;
    QuantizedWeights weights;
    int split_features, split_depth;  // of each split
  };

  // A product of few tiles splits the depth, as if each split had features of its own. This moves
  // the tile to the features that it stands for, and returns its first depth.
  __device__ static int split(const Params& params, Tile& tile) {
    if constexpr (!Config::kSplits) return 0;
    // Only whole tiles split. Without a split, a cluster's second block may lie past the features.
    const int index = (tile.feature & -Config::tile_features()) / params.split_features;
    tile.feature -= index * params.split_features;
    return index * params.split_depth;
  }

  __device__ static int slab_bytes(const Params& params) {
    return sizeof(Slab) - (params.weights.zeros ? 0 : sizeof(Slab::zeros));
  }

  __device__ static void load(const Params& params, uint64_t* barrier, char* to, const Tile& tile,
                              int k) {
    const int word = k / Unpack::kPieceDepth * (kPieceBytes / 4);
    const int group = k >> params.weights.group_shift;
#pragma unroll
    for (int i = 0; i < Config::kSlabs; ++i) {
      Slab& slab = reinterpret_cast<Slab*>(to)[i];
      const int strip = params.slabs.feature(tile, i) / kStrip;
      auto copy = [&](const CUtensorMap& map, void* box, int x) {
        cute::SM90_TMA_LOAD_4D::copy(&map, barrier, kCacheHint, box, x, strip, tile.group, 0);
      };
      copy(params.values, slab.values, word);
      copy(params.scales, slab.scales, (Unpack::kHeadBytes + group * Unpack::kGroupBytes) / 4);
      if (params.weights.zeros) copy(params.zeros, slab.zeros, group * kStrip);
    }
  }
};

}  // namespace grouped_gemm
