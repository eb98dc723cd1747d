// Quantised weights for many rows. They land packed in a stage, and a fourth warpgroup turns them
// into 16-bit ones in place. The MMAs then run as over plain weights, in tiles as wide.
//
// A slab is [8 runs, 4 strips, 256 bytes] throughout, and a warp keeps to its own strip. Its scales
// land in run 0, its zero points in run 1, and its values from run 2 on.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cutlass_extensions/mainloop/plain_features.cuh"
#include "cutlass_extensions/mainloop/unpacking_mainloop.cuh"

namespace grouped_gemm {

// Only the fourth warpgroup depends on the format, so one kernel serves all.
template <class Element>
struct StagedConfig : KernelConfig<Element, Element, Product::kWeightsNK> {
  static constexpr int kGatherWarps = kWarpgroupWarps;
  static constexpr bool kUnpacksInStage = true;
};

template <class Config>
struct StagedFeatures {
  static constexpr int kStrips = kSlab / kStrip, kStripBytes = 256,
                       kRunBytes = kStrips * kStripBytes;
  static constexpr int kZeros = kRunBytes, kValues = 2 * kRunBytes;

  struct Params {
    CUtensorMap values;         // {a strip's run, strips, runs, matrices}
    CUtensorMap scales, zeros;  // {a strip's elements, strips, matrices, 1}
    SlabMap slabs;
    QuantizedWeights weights;
    Layout layout;
  };

  GG_HOST_DEVICE static int value_runs(const Layout& layout) { return layout.bits / 2; }

  __device__ static int slab_bytes(const Params& params) {
    return (value_runs(params.layout) + (params.weights.zeros ? 2 : 1)) * kRunBytes;
  }

  __device__ static void load(const Params& params, uint64_t* barrier, char* to, const Tile& tile,
                              int k) {
    const int run = k / Config::kStageDepth * value_runs(params.layout);
    const int group = k >> params.weights.group_shift;
#pragma unroll
    for (int i = 0; i < Config::kSlabs; ++i) {
      const int strip = params.slabs.feature(tile, i) / kStrip;
      auto copy = [&](const CUtensorMap& map, int offset, int x, int z, int w) {
        cute::SM90_TMA_LOAD_4D::copy(&map, barrier, kCacheHint, to + i * kSlabBytes + offset, x,
                                     strip, z, w);
      };
      copy(params.values, kValues, 0, run, tile.group);
      copy(params.scales, 0, (params.layout.head_bytes + group * params.layout.group_bytes) / 4,
           tile.group, 0);
      if (params.weights.zeros) copy(params.zeros, kZeros, group * kStrip, tile.group, 0);
    }
  }
};

template <class Config, class Loader, class Gatherer>
struct StagedMainloop : Mainloop<Config, Loader, Gatherer> {
  using Base = Mainloop<Config, Loader, Gatherer>;
  using Pipe = typename Base::Pipe;

  // The fourth warpgroup's part of a tile.
  __device__ static void gather(const typename Base::Params& params, const Pipe& pipeline,
                                const Tile& tile) {
    const QuantizedWeights& weights = params.loader.features.weights;
    with_format(weights.format, [&](auto format) {
      constexpr Format kFormat = decltype(format)::value;
      if constexpr (kFormat == Format::kInt8) {
        if (!weights.zeros) return unpack_tile<kFormat, true>(weights, pipeline, tile);
      }
      unpack_tile<kFormat, false>(weights, pipeline, tile);
    });
  }

  template <class Acc, class F>
  __device__ __forceinline__ static void multiply(const typename Base::Params& params,
                                                  Pipe pipeline, const Tile& tile, Acc& acc,
                                                  F nearly_done) {
    Base::multiply(params, pipeline, {tile, Acc::kSlabs}, acc, nearly_done);
    const auto& features = params.loader.features;
    if (features.weights.format != Format::kNvfp4 || tile.depth == 0) return;
    scale_by_heads<Unpacker<Element, Format::kNvfp4>>(features.weights, features.slabs, tile, acc);
  }

 private:
  using Element = typename Config::Element;
  using Features = StagedFeatures<Config>;

  template <Format format, bool Symmetric>
  __device__ __forceinline__ static void unpack_tile(const QuantizedWeights& weights, Pipe pipeline,
                                                     const Tile& tile) {
    const int own = threadIdx.x % kWarpgroupThreads / 32 * Features::kStripBytes;
#pragma unroll 1
    for (int k = 0; k < tile.depth; k += Config::kStageDepth) {
      pipeline.wait_for_packed();
#pragma unroll 1
      for (int slab = 0; slab < Config::kSlabs; ++slab) {
        unpack_strip<format, Symmetric>(weights,
                                        pipeline.stage().features + slab * kSlabBytes + own);
      }
      pipeline.arrive_unpacked();
      pipeline.advance();
    }
  }

  // The last slice goes first, so that the scales are overwritten last.
  template <Format format, bool Symmetric>
  __device__ __forceinline__ static void unpack_strip(const QuantizedWeights& weights,
                                                      char* strip) {
    using Unpack = Unpacker<Element, format>;
    constexpr int kApart = Features::kRunBytes, kGroup = Unpack::kSmallestGroup;
    uint4 pieces[Config::kStageDepth / Unpack::kPieceDepth];
#pragma unroll
    for (int i = 0; i < Config::kStageDepth / Unpack::kPieceDepth; ++i) {
      pieces[i] = Unpack::template part_of<kApart>(strip + Features::kValues + 2 * i * kApart);
    }
    const bool has_small_groups = Unpack::kFixedGroup || 1 << weights.group_shift == kGroup;
    char* line = strip + threadIdx.x % 32 / 16 * kApart + threadIdx.x % 16 * 16;
    Unpack unpacker;
#pragma unroll
    for (int slice = Base::kSlices - 1; slice >= 0; --slice) {
      const int end = (slice + 1) * kSliceDepth, group = has_small_groups ? (end - 1) / kGroup : 0;
      if (end == Config::kStageDepth || (end % kGroup == 0 && has_small_groups)) {
        unpacker.set_group(
            strip + group * Unpack::kGroupBytes,
            reinterpret_cast<const int8_t*>(strip + Features::kZeros) + group * kStrip,
            !Symmetric && weights.zeros);
      }
      uint32_t a[4];
      unpacker.template slice<Symmetric>(pieces[slice / Unpack::kPieceSlices],
                                         slice % Unpack::kPieceSlices, a);
      __syncwarp();
      cute::SM90_U32x4_STSM_N::copy(a[0], a[1], a[2], a[3],
                                    *reinterpret_cast<cute::uint128_t*>(line + 2 * slice * kApart));
    }
  }
};

}  // namespace grouped_gemm
