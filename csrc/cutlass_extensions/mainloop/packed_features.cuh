// TmaLoader's features when they are quantised weights. They arrive packed, and a mainloop
// turns them into registers.
#pragma once

#include "cutlass_extensions/mainloop/plain_features.cuh"
#include "cutlass_extensions/quantized/unpack.cuh"

namespace grouped_gemm {

template <class Config>
struct PackedFeatures {
  using Unpack = Unpacker<typename Config::Element, Config::kFormat>;
  static constexpr int kStrips = kSlab / kStrip;  // one for each warp
  // A box's line has at most 256 elements, which for the values are of 8 bytes.
  using Word = int64_t;
  static constexpr int kMostDepth = 256 * sizeof(Word) / kPieceBytes * Unpack::kPieceDepth;

  // What lies in a stage in place of a slab: the values, the scales and the zero points, each by
  // strip. The groups are those from the stage's first on.
  struct Slab {
    int strip_bytes, groups, scales_at, zeros_at, bytes, loaded_bytes;

    Slab(const QuantizedWeights& weights, int depth)
        : strip_bytes(depth / Unpack::kPieceDepth * kPieceBytes),
          groups(std::max(depth >> weights.group_shift, 1)),
          scales_at(kStrips * strip_bytes),
          zeros_at(scales_at + box_room(Unpack::kGroupBytes)),
          bytes(zeros_at + (weights.zeros ? box_room(kStrip) : 0)),
          loaded_bytes(scales_at +
                       kStrips * groups * (Unpack::kGroupBytes + (weights.zeros ? kStrip : 0))) {}

    int box_room(int group_bytes) const {
      return divide_up(kStrips * groups * group_bytes, 128) * 128;
    }
  };

  // Each map has the dimensions {a strip's elements, strips, matrices, 1}.
  struct Params {
    CUtensorMap values, scales, zeros;
    SlabMap slabs;
    Slab slab;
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

  __device__ static int slab_bytes(const Params& params) { return params.slab.loaded_bytes; }

  template <class Barrier>
  __device__ static void load(const Params& params, Barrier barrier, char* to, const Tile& tile,
                              int k) {
    const int word = k / Unpack::kPieceDepth * (kPieceBytes / sizeof(Word));
    const int group = k >> params.weights.group_shift;
#pragma unroll
    for (int i = 0; i < Config::kSlabs; ++i) {
      char* slab = to + i * params.slab.bytes;
      const int strip = params.slabs.feature(tile, i) / kStrip;
      auto copy = [&](const CUtensorMap& map, void* box, int x) {
        load_box(map, barrier, box, x, strip, tile.group, 0);
      };
      copy(params.values, slab, word);
      copy(params.scales, slab + params.slab.scales_at,
           (Unpack::kHeadBytes + group * Unpack::kGroupBytes) / 4);
      if (params.weights.zeros) copy(params.zeros, slab + params.slab.zeros_at, group * kStrip);
    }
  }

  // This warp's strip in a stage's features. The depth `first + k` counts from the stage's first,
  // and k is a constant.
  class Strip {
   public:
    __device__ Strip(const Params& params, int slab) : shift_(params.weights.group_shift) {
      const int start = slab * params.slab.bytes, groups = warp() * params.slab.groups;
      values_ = start + warp() * params.slab.strip_bytes;
      scales_ = start + params.slab.scales_at + groups * Unpack::kGroupBytes;
      zeros_ = start + params.slab.zeros_at + groups * kStrip;
      asm volatile(""
                   : "+r"(values_), "+r"(scales_), "+r"(zeros_));  // or each stage finds them anew
    }

    __device__ const char* values(const char* features, int k) const {
      return features + values_ + k * (kPieceBytes / Unpack::kPieceDepth);
    }
    __device__ const char* scales(const char* features, int first, int k = 0) const {
      return features + scales_ + group(first, k) * Unpack::kGroupBytes;
    }
    __device__ const int8_t* zeros(const char* features, int first, int k = 0) const {
      return reinterpret_cast<const int8_t*>(features) + zeros_ + group(first, k) * kStrip;
    }

   private:
    __device__ int group(unsigned first, int k) const {
      constexpr int kGroup = Unpack::kSmallestGroup;
      return Unpack::kFixedGroup ? first / kGroup + k / kGroup : (first + k) >> shift_;
    }

    int values_, scales_, zeros_, shift_;
  };

  // Applies the factors that a format keeps for whole features.
  template <class Acc>
  __device__ __forceinline__ static void scale_by_heads(const Params& params, Tile tile, Acc& acc) {
    if constexpr (Unpack::kHeadBytes > 0) {
      split(params, tile);
      const int feature = params.slabs.feature(tile, Acc::block_slab(0));
      const int64_t strip = params.weights.strip(tile.group, feature / kStrip + warp());
      const float factors[] = {Unpack::factor(params.weights, strip, 0),
                               Unpack::factor(params.weights, strip, 1)};
      acc.for_each([&](float& value, int, int half) { value *= factors[half]; });
    }
  }

 private:
  __device__ static int warp() { return threadIdx.x % kWarpgroupThreads / 32; }
};

}  // namespace grouped_gemm
