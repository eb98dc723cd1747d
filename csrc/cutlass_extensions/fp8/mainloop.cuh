// The mainloop on FP8 MMAs. They keep only about 14 bits of a sum, and cut off the rest. So each
// stage has sums of its own, which are scaled and added in fp32, as DeepSeek-V3's report describes.
// One consumer adds while the other multiplies.
#pragma once

#include "cutlass_extensions/fp8/features.cuh"
#include "cutlass_extensions/mainloop/mainloop.cuh"

namespace grouped_gemm::fp8 {

template <class Config, class Loader, class Gatherer>
struct ScalingMainloop : Mainloop<Config, Loader, Gatherer> {
  using Base = Mainloop<Config, Loader, Gatherer>;
  using Pipe = typename Base::Pipe;

  // The consumers take no turns, so nothing is called when the tile is nearly done.
  template <class Acc, class F>
  __device__ __forceinline__ static void multiply(const typename Base::Params& params,
                                                  Pipe pipeline, const Tile& tile, Acc& acc, F) {
    static_assert(Acc::kSlabs == 1);
    constexpr int kParts = Acc::kWidth > Config::kWidestPart ? 2 : 1;
    using Sums = Accumulator<1, Acc::kWidth / kParts>;
    const int steps = divide_up(tile.depth, Config::kStageDepth);
    acc.for_each([](float& value, int, int) { value = 0; });
    if (steps == 0) return;

    RowScales<Acc::kWidth> rows;
    if constexpr (!Config::kSpans) rows.load(params.loader.features, tile, 0);
    Sums sums;
    sums.for_each([](float& value, int, int) { value = 0; });
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if constexpr (Config::kSpans) rows.load(params.loader.features, tile, step);
      pipeline.wait();
      const auto& stage =
          *reinterpret_cast<const typename Weights::Stage*>(pipeline.stage().features);
      const volatile float* scales = &stage.scales[Acc::block_slab(0)][thread_feature()];
      const float by_feature[] = {scales[0], scales[8]};
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        sum_stage(pipeline.stage(), part * Sums::kWidth, sums);
        if (part == kParts - 1) pipeline.release(pipeline.index());
        float* totals = &acc.values[0][part * Sums::kValues];
        if constexpr (Config::kSpans) rows.apply(part * Sums::kWidth, sums);
#pragma unroll
        for (int i = 0; i < Sums::kValues; ++i) {
          totals[i] += sums.values[0][i] * by_feature[i / 2 % 2];
          cute::warpgroup_fence_operand(totals[i]);
        }
      }
      pipeline.advance();
    }
    if constexpr (!Config::kSpans) rows.apply(0, acc);
  }

 private:
  using Weights = Features<Config>;

  // The scales of a tile's columns. A lane holds every 32nd, and they load under the MMAs.
  template <int Width>
  struct RowScales {
    float own[Width / 32];

    __device__ __forceinline__ void load(const typename Weights::Params& from, const Tile& tile,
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

  // Sets `sums` to the stage's product, for the columns from `first` on.
  template <class Sums>
  __device__ __forceinline__ static void sum_stage(const typename Pipe::Stage& stage, int first,
                                                   Sums& sums) {
    sums.fence();
    cute::warpgroup_arrive();
#pragma unroll
    for (int slice = 0; slice < Base::kSlices; ++slice) {
      Base::mma(describe_runs(stage.features + Sums::block_slab(0) * kSlabBytes, slice),
                Base::describe_columns(stage, slice, first), sums.values[0], slice > 0);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    sums.fence();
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
