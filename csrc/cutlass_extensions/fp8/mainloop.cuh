// The mainloop on FP8 MMAs. The packed weights go through registers as they are, and the scales
// apply to the sums.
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
    const int steps = divide_up(tile.depth, Config::kStageDepth);
    acc.for_each([](float& value, int, int) { value = 0; });
    acc.fence();
    if (steps == 0) return nearly_done();

    RunningScale running[Acc::kSlabs][2];
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      pipeline.wait();
      if (step == steps - 1) nearly_done();
#pragma unroll
      for (int slab = 0; slab < Acc::kSlabs; ++slab) {
        if constexpr (Config::kBlocks) rescale(pipeline, running[slab], acc, slab);
        start(pipeline, acc, slab);
        // Without this, ptxas would wait for this slab's MMAs before the next one's rescaling.
        cute::warpgroup_wait<1>();
      }
      // It serialises the MMAs unless all have ended when the loop turns.
      cute::warpgroup_wait<0>();
      acc.fence();
      pipeline.release(pipeline.index());
      pipeline.advance();
    }

    float by_feature[Acc::kSlabs][2];
#pragma unroll
    for (int i = 0; i < 2 * Acc::kSlabs; ++i) {
      if constexpr (Config::kBlocks) {
        by_feature[i / 2][i % 2] = running[i / 2][i % 2].unit();
      } else {
        const int strip = weights.slabs.feature(tile, i / 2) / kStrip + warp();
        const float* scales = reinterpret_cast<const float*>(weights.weights.scales) +
                              weights.weights.strip(tile.group, strip) * kStrip;
        by_feature[i / 2][i % 2] = scales[lane() / 4 + i % 2 * 8];
      }
    }
    scale(weights.row_scales, by_feature, tile, acc);
  }

 private:
  using Weights = Features<Config>;

  __device__ static int warp() { return threadIdx.x % kWarpgroupThreads / 32; }
  __device__ static int lane() { return threadIdx.x % 32; }

  __device__ static const typename Weights::Stage& weights_in(const Pipe& pipeline) {
    return *reinterpret_cast<const typename Weights::Stage*>(pipeline.stage().features);
  }

  // Moves a slab's sums on to this stage's scales, as FBGEMM does.
  template <class Acc>
  __device__ __forceinline__ static void rescale(const Pipe& pipeline, RunningScale (&running)[2],
                                                 Acc& acc, int slab) {
    const float* scales = &weights_in(pipeline).scales[slab][warp()][lane() / 4];
    const float factors[] = {running[0].advance(scales[0]), running[1].advance(scales[8])};
#pragma unroll
    for (int i = 0; i < Acc::kValues; ++i) {
      float& value = acc.values[slab][i];
      cute::warpgroup_fence_operand(value);
      value *= factors[i / 2 % 2];
      cute::warpgroup_fence_operand(value);
    }
  }

  // Starts a slab's MMAs for this stage.
  template <class Acc>
  __device__ __forceinline__ static void start(const Pipe& pipeline, Acc& acc, int slab) {
    uint4 pieces[Weights::kPieces];
#pragma unroll
    for (int i = 0; i < Weights::kPieces; ++i) {
      uint4& a = pieces[i] = weights_in(pipeline).values[slab][warp()][i][lane()];
      cute::warpgroup_fence_operand(a.x), cute::warpgroup_fence_operand(a.y);
      cute::warpgroup_fence_operand(a.z), cute::warpgroup_fence_operand(a.w);
    }
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < Weights::kPieces; ++i) {
      fma<Acc::kWidth>(pieces[i], Base::describe_columns(pipeline.stage(), i), acc.values[slab],
                       std::make_index_sequence<Acc::kValues>{});
    }
    cute::warpgroup_commit_batch();
  }

  template <class Acc>
  __device__ __forceinline__ static void scale(const float* row_scales,
                                               const float (&by_feature)[Acc::kSlabs][2],
                                               const Tile& tile, Acc& acc) {
    float by_column[Acc::kWidth / 32];  // a lane loads every 32nd
#pragma unroll
    for (int i = 0; i < Acc::kWidth / 32; ++i) {
      by_column[i] = row_scales[tile.start + lesser(tile.column + 32 * i + lane(), tile.size - 1)];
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

  template <int Width, size_t... I>
  __device__ __forceinline__ static void fma(const uint4& a, uint64_t b, float* values,
                                             std::index_sequence<I...>) {
    using E4M3 = cutlass::float_e4m3_t;
    using Shape = cute::Shape<cute::Int<kSlab>, cute::Int<Width>, cute::_32>;
    using Op = decltype(cute::SM90::GMMA::rs_op_selector<E4M3, E4M3, float, Shape>());
    Op::fma(a.x, a.y, a.z, a.w, b, values[I]...);
  }
};

}  // namespace grouped_gemm::fp8
