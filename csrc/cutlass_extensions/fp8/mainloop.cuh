// The mainloop on FP8 MMAs, whose scales apply to the sums.
#pragma once

#include "cutlass_extensions/fp8/features.cuh"
#include "cutlass_extensions/mainloop/mainloop.cuh"

namespace grouped_gemm::fp8 {

template <class Config, class Loader, class Gatherer>
struct ScalingMainloop : Mainloop<Config, Loader, Gatherer> {
  using Base = Mainloop<Config, Loader, Gatherer>;
  using Pipe = typename Base::Pipe;

  template <class Acc, class F>
  __device__ __forceinline__ static void multiply(const typename Base::Params& params,
                                                  Pipe pipeline, const Tile& tile, Acc& acc,
                                                  F nearly_done) {
    const typename Weights::Params& weights = params.loader.features;
    // A lane holds every 32nd column's scale, and that of one of its warp's features. They load
    // under the MMAs.
    float by_column[Acc::kWidth / 32] = {}, own_feature = 0;
    if (tile.depth > 0) {
#pragma unroll
      for (int i = 0; i < Acc::kWidth / 32; ++i) {
        const int row = tile.start + lesser(tile.column + 32 * i + lane(), tile.size - 1);
        by_column[i] = weights.row_scales[row];
      }
    }
    if (tile.depth > 0 && !Config::kBlocks) {
      const int first =
          lane() < kStrip ? weights.slabs.feature(tile, 0) : weights.slabs.feature(tile, 1);
      const int64_t strip = weights.weights.strip(tile.group, (first + thread_feature()) / kStrip);
      own_feature =
          reinterpret_cast<const float*>(weights.weights.scales)[strip * kStrip + lane() % kStrip];
    }
    float by_feature[Acc::kSlabs][2];
    if constexpr (Config::kBlocks) {
      multiply_blocks(pipeline, tile, acc, by_feature, nearly_done);
    } else {
      Base::multiply(params, pipeline, {tile, Acc::kSlabs}, acc, nearly_done);
    }
#pragma unroll
    for (int i = 0; i < (Config::kBlocks ? 0 : 2 * Acc::kSlabs); ++i) {
      by_feature[i / 2][i % 2] = __shfl_sync(~0u, own_feature, 8 * i + lane() / 4);
    }
#pragma unroll
    for (int j = 0; j < Acc::kWidth / 8; ++j) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const float row = __shfl_sync(~0u, by_column[j / 4], j % 4 * 8 + thread_column() + c);
#pragma unroll
        for (int i = 0; i < 2 * Acc::kSlabs; ++i) {
          acc.values[i / 2][4 * j + i % 2 * 2 + c] *= row * by_feature[i / 2][i % 2];
        }
      }
    }
  }

 private:
  using Weights = Features<Config>;

  __device__ static int lane() { return threadIdx.x % 32; }

  // One slab moves on to the stage's scales, as in FBGEMM, while the other's MMAs run. Gives the
  // units in which the sums end.
  template <class Acc, class F>
  __device__ __forceinline__ static void multiply_blocks(Pipe pipeline, const Tile& tile, Acc& acc,
                                                         float (&units)[Acc::kSlabs][2],
                                                         F nearly_done) {
    acc.for_each([](float& value, int, int) { value = 0; });
    acc.fence();
    RunningScale running[Acc::kSlabs][2];
    int left = divide_up(tile.depth, Config::kStageDepth);
    if (left == 0) nearly_done();

    // ptxas serialises the MMAs unless all have ended when a loop turns, so a turn has several
    // stages.
    auto turns_of = [&](auto stages) __attribute__((always_inline)) {
#pragma unroll 1
      while (left >= stages) {
        int held = 0;
#pragma unroll
        for (int i = 0; i < stages; ++i) {
          pipeline.wait();
          if (--left == 0 && i == stages - 1) nearly_done();
#pragma unroll
          for (int slab = 0; slab < Acc::kSlabs; ++slab) {
            const auto& stage =
                *reinterpret_cast<const typename Weights::Stage*>(pipeline.stage().features);
            const float* scales = &stage.scales[slab][thread_feature()];
            const float factors[] = {running[slab][0].advance(scales[0]),
                                     running[slab][1].advance(scales[8])};
            if (i > 0) cute::warpgroup_wait<1>();
            if (i > 0 && slab == Acc::kSlabs - 1) pipeline.release(held);
            rescale(acc.values[slab], factors);
            cute::warpgroup_arrive();
#pragma unroll
            for (int slice = 0; slice < Base::kSlices; ++slice) {
              Base::mma(pipeline.stage(), slab, slice, acc);
            }
            cute::warpgroup_commit_batch();
            // Without this, ptxas would wait for this slab's MMAs before the next one's rescaling.
            if (i == 0 && slab == 0) cute::warpgroup_wait<1>();
          }
          held = pipeline.index();
          pipeline.advance();
        }
        cute::warpgroup_wait<0>();
        acc.fence();
        pipeline.release(held);
      }
    };
    turns_of(cute::Int<4>{});
    turns_of(cute::Int<1>{});
#pragma unroll
    for (int i = 0; i < 2 * Acc::kSlabs; ++i) units[i / 2][i % 2] = running[i / 2][i % 2].unit();
  }

  template <int Count>
  __device__ __forceinline__ static void rescale(float (&values)[Count],
                                                 const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      cute::warpgroup_fence_operand(values[i]);
      values[i] *= factors[i / 2 % 2];
      cute::warpgroup_fence_operand(values[i]);
    }
  }
};

}  // namespace grouped_gemm::fp8
