// The mainloop on FP8 MMAs. They keep only about 14 bits of a sum, and cut off the rest. So each
// 128 of the depth has sums of its own, which are scaled and added in fp32, as DeepSeek-V3's report describes.
// One consumer adds while the other multiplies.
#pragma once

#include "cutlass_extensions/fp8/features.cuh"
#include "cutlass_extensions/mainloop/mainloop.cuh"
#include "cutlass_extensions/fp8/four_bits.cuh"
#include "cutlass_extensions/mainloop/packed_features.cuh"

namespace grouped_gemm::fp8 {

template <class Config, class Loader, class Gatherer>
struct ScalingMainloop : Mainloop<Config, Loader, Gatherer> {
  using Base = Mainloop<Config, Loader, Gatherer>;
  using Pipe = typename Base::Pipe;

  // A consumer's turn is the start of its MMAs for 128 of the depth. Otherwise both would add at the
  // same time.
  template <class Acc, class Turns>
  __device__ __forceinline__ static void multiply(const typename Base::Params& params,
                                                  Pipe pipeline, const Tile& tile, Acc& acc,
                                                  const Turns& turns) {
    static_assert(Acc::kSlabs == 1);
    constexpr int kParts = Acc::kWidth > Config::kWidestPart ? 2 : 1;
    using Sums = Accumulator<1, Acc::kWidth / kParts>;
    const auto& layout = params.loader.features;
    acc.for_each([](float& value, int, int) { value = 0; });
    if (tile.depth == 0) return;

    RowScales<Acc::kWidth> rows;
    if constexpr (!Config::kSpans) rows.load(layout, tile, 0);
    Sums sums;
    sums.for_each([](float& value, int, int) { value = 0; });
#pragma unroll 1
    for (int k = 0; k < tile.depth; k += kBlock) {
      const int mask = kUnpacks ? pipeline.shape.stage_depth() - 1 : kBlock - 1, first = k & mask;
      const bool ends_stage = (k + kBlock & mask) == 0 || k + kBlock >= tile.depth;
      if constexpr (Config::kSpans) rows.load(layout, tile, k / kBlock);
      if (first == 0) pipeline.wait();
      const auto stage = pipeline.stage();
      const char* columns = stage.columns + first * pipeline.shape.max_width();
      auto weights = weights_of(layout, stage.features, Acc::block_slab(0), first);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        turns.wait();
        start_sums(weights.a, columns, part * Sums::kWidth, sums);
        turns.pass();
        cute::warpgroup_wait<0>();
        sums.fence();
        if (part == kParts - 1 && ends_stage) pipeline.release(pipeline.index());
        if constexpr (Config::kSpans) rows.apply(part * Sums::kWidth, sums);
        float* totals = &acc.values[0][part * Sums::kValues];
#pragma unroll
        for (int i = 0; i < Sums::kValues; ++i) {
          totals[i] += sums.values[0][i] * weights.units[i / 2 % 2];
          cute::warpgroup_fence_operand(totals[i]);
        }
      }
      if (ends_stage) pipeline.advance();
    }
    if constexpr (!Config::kSpans) rows.apply(0, acc);
    if constexpr (kUnpacks) PackedFeatures<Config>::scale_by_heads(layout, tile, acc);
  }

 private:
  static constexpr bool kUnpacks = Config::kFormat != Format::kFp8;
  using Layout = decltype(Loader::Params::features);

  // As FourBits, for FP8 weights, which wgmma reads where they lie.
  struct InPlace {
    uint64_t a[Base::kSlices];
    float units[2];
  };

  // Of a slab, from that depth of its stage on.
  __device__ __forceinline__ static auto weights_of(const Layout& layout, const char* features,
                                                    int slab, int first) {
    if constexpr (kUnpacks) {
      const auto strip =
          PackedFeatures<Config>::strip_from(layout, features + slab * layout.slab.bytes, first);
      FourBits<Config::kFormat> weights(strip.values, strip.scales,
                                        layout.weights.zeros ? strip.zeros : nullptr,
                                        layout.weights.group_shift);
#pragma unroll
      for (int i = 0; i < 4 * Base::kSlices; ++i) cute::warpgroup_fence_operand(weights.a[i / 4][i % 4]);
      return weights;
    } else {
      const auto& stage = *reinterpret_cast<const typename Features<Config>::Stage*>(features);
      const volatile float* scales = &stage.scales[slab][thread_feature()];
      InPlace weights{{}, {scales[0], scales[8]}};
#pragma unroll
      for (int i = 0; i < Base::kSlices; ++i) weights.a[i] = describe_runs(features + slab * kSlabBytes, i);
      return weights;
    }
  }

  // The scales of a tile's columns. A lane holds every 32nd, and they load under the MMAs.
  template <int Width>
  struct RowScales {
    float own[Width / 32];

    __device__ __forceinline__ void load(const Layout& from, const Tile& tile,
                                         int span) {
#pragma unroll
      for (int i = 0; i < Width / 32; ++i) {
        const int column = tile.column + 32 * i + threadIdx.x % 32;
        const int64_t row = tile.start + lesser(column, tile.size - 1);
        own[i] = from.row_scales[row * (Config::kSpans ? from.row_stride : 1) + span];
      }
    }

    // To sums that start at that column.
    template <class Sums>
    __device__ __forceinline__ void apply(int first, Sums& sums) const {
#pragma unroll
      for (int i = 0; i < Sums::kWidth / 4; ++i) {
        const int column = first + i / 2 * 8 + i % 2;
        const float scale = __shfl_sync(~0u, own[column / 32], column % 32 + thread_column());
        sums.values[0][i / 2 * 4 + i % 2] *= scale;
        sums.values[0][i / 2 * 4 + i % 2 + 2] *= scale;
      }
    }
  };

  // Starts to set `sums` to the product, for the columns from `first` on.
  template <class A, class Sums>
  __device__ __forceinline__ static void start_sums(const A (&a)[Base::kSlices], const char* columns,
                                                    int first, Sums& sums) {
    sums.fence();
    cute::warpgroup_arrive();
#pragma unroll
    for (int slice = 0; slice < Base::kSlices; ++slice) {
      Base::mma(a[slice], Base::describe_columns(columns, slice, first), sums.values[0], slice > 0);
    }
    cute::warpgroup_commit_batch();
  }

  // A slab of weights is [runs, 64 features, 16 bytes], with no swizzle.
  __device__ __forceinline__ static uint64_t describe_runs(const char* slab, int slice) {
    cute::GmmaDescriptor fixed;
    fixed.bitfield.stride_byte_offset_ = 8;       // to the next 8 features, in units of 16 bytes
    fixed.bitfield.leading_byte_offset_ = kSlab;  // to the next run
    return Base::placed(fixed, slab, slice * kSlab * Base::kSliceBytes);
  }
};

}  // namespace grouped_gemm::fp8
