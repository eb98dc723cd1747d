// The mainloop on FP8 MMAs. They keep only about 14 bits of a sum, and cut off the rest. So each
// 128 of the depth has sums of its own, which are scaled and added in fp32, as DeepSeek-V3's report
// describes. One consumer adds while the other multiplies.
#pragma once

#include "cutlass_extensions/fp8/features.cuh"
#include "cutlass_extensions/fp8/four_bits.cuh"
#include "cutlass_extensions/mainloop/mainloop.cuh"
#include "cutlass_extensions/mainloop/packed_features.cuh"

namespace grouped_gemm::fp8 {

template <class Config, class Loader, class Gatherer>
struct ScalingMainloop : Mainloop<Config, Loader, Gatherer> {
  using Base = Mainloop<Config, Loader, Gatherer>;
  using Pipe = typename Base::Pipe;

  static constexpr bool kTakesTurns = false;

  template <class Acc, class Turns>
  __device__ __forceinline__ static void multiply(const typename Base::Params& params,
                                                  Pipe& pipeline, const Tile& tile, Acc& acc,
                                                  const Turns&) {
    static_assert(Acc::kSlabs == 1);
    constexpr int kParts = Acc::kWidth > Config::kWidestPart ? 2 : 1;
    using Sums = Accumulator<1, Acc::kWidth / kParts>;
    const auto& layout = params.loader.features;
    acc.for_each([](float& value, int, int) { value = 0; });
    if (tile.depth == 0) return;

    RowScales<Acc::kWidth> rows;
    if constexpr (!Config::kSpans) rows.load(layout, tile, 0);
    const typename Source::Strip strip(layout, Acc::block_slab(0));
    Sums sums;
    sums.for_each([](float& value, int, int) { value = 0; });
#pragma unroll 1
    for (int k = 0; k < tile.depth; k += kBlock) {
      if constexpr (Config::kSpans) rows.load(layout, tile, k / kBlock);
      Block block = block_at(layout, strip, pipeline, k, tile.depth);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        start_sums(block, part * Sums::kWidth, sums);
        cute::warpgroup_wait<0>();
        sums.fence();
        if (part == kParts - 1 && block.ends >= 0) pipeline.release(block.ends);
        if constexpr (Config::kSpans) rows.apply(part * Sums::kWidth, sums);
        float* totals = &acc.values[0][part * Sums::kValues];
#pragma unroll
        for (int i = 0; i < Sums::kValues; ++i) {
          totals[i] += sums.values[0][i] * block.weights.units[i / 2 % 2];
          cute::warpgroup_fence_operand(totals[i]);
        }
      }
    }
    if constexpr (!Config::kSpans) rows.apply(0, acc);
    if constexpr (kUnpacks) Source::scale_by_heads(layout, tile, acc);
  }

 private:
  static constexpr bool kUnpacks = Config::kFormat != Format::kFp8;
  using Source = std::conditional_t<kUnpacks, PackedFeatures<Config>, Features<Config>>;
  using Layout = decltype(Loader::Params::features);

  // As FourBits, for FP8 weights, which wgmma reads where they lie.
  struct InPlace {
    const char* slab;
    float units[2];
  };

  // The operands for 128 of the depth.
  struct Block {
    std::conditional_t<kUnpacks, FourBits<Config::kFormat>, InPlace> weights;
    const char* columns;
    int ends;  // the stage that it is the last of, or -1
  };

  // Called for each in turn.
  __device__ __forceinline__ static Block block_at(const Layout& layout,
                                                   const typename Source::Strip& strip,
                                                   Pipe& pipeline, int k, int depth) {
    const int mask = kUnpacks ? pipeline.shape.stage_depth() - 1 : kBlock - 1;
    const int first = kUnpacks ? k & mask : 0, index = pipeline.index();
    const bool ends = !kUnpacks || (k + kBlock & mask) == 0 || k + kBlock >= depth;
    if (first == 0) pipeline.wait();
    const auto [features, columns] = pipeline.stage();
    if (ends) pipeline.advance();
    if constexpr (kUnpacks) {
      const int8_t* zeros = layout.weights.zeros ? strip.zeros(features, first) : nullptr;
      return {{strip.values(features, first), strip.scales(features, first), zeros,
               layout.weights.group_shift},
              columns + first * pipeline.shape.max_width(),
              ends ? index : -1};
    } else {
      const auto& stage = *reinterpret_cast<const typename Source::Stage*>(features);
      const volatile float* scales = &stage.scales[strip.slab][thread_feature()];
      __builtin_assume(index >= 0);
      return {{features + strip.slab * kSlabBytes, {scales[0], scales[8]}}, columns, index};
    }
  }

  // The scales of a tile's columns. A lane holds every 32nd, and they load under the MMAs.
  template <int Width>
  struct RowScales {
    float own[Width / 32];

    __device__ __forceinline__ void load(const Layout& from, const Tile& tile, int span) {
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
  template <class Sums>
  __device__ __forceinline__ static void start_sums(Block& block, int first, Sums& sums) {
    if constexpr (kUnpacks) {
#pragma unroll
      for (int i = 0; i < 4 * Base::kSlices; ++i) {
        if (first == 0) cute::warpgroup_fence_operand(block.weights.a[i / 4][i % 4]);
      }
    }
    sums.fence();
    cute::warpgroup_arrive();
#pragma unroll
    for (int slice = 0; slice < Base::kSlices; ++slice) {
      const uint64_t columns = Base::describe_columns(block.columns, slice, first);
      if constexpr (kUnpacks) {
        Base::mma(block.weights.a[slice], columns, sums.values[0], slice > 0);
      } else {
        Base::mma(describe_runs(block.weights.slab, slice), columns, sums.values[0], slice > 0);
      }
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
