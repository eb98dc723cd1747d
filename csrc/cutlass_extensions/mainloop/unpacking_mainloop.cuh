// The mainloop over quantised weights: wgmma takes them from registers, where one slice is unpacked
// while the one before it is multiplied.
#pragma once

#include "cutlass_extensions/mainloop/mainloop.cuh"
#include "cutlass_extensions/mainloop/packed_features.cuh"
#include "cutlass_extensions/quantized/unpack.cuh"

namespace grouped_gemm {

// Applies the factors that a format keeps for whole features.
template <class Unpack, class Acc>
__device__ __forceinline__ void scale_by_heads(const QuantizedWeights& weights,
                                               const SlabMap& slabs, const Tile& tile, Acc& acc) {
  const int warp = threadIdx.x % kWarpgroupThreads / 32;
#pragma unroll
  for (int i = 0; i < 2 * Acc::kSlabs; ++i) {
    const int64_t strip = weights.strip(tile.group, slabs.feature(tile, i / 2) / kStrip + warp);
    const float factor = Unpack::factor(weights, strip, i % 2);
#pragma unroll
    for (int j = i % 2 * 2; j < Acc::kValues; j += 4) {
      acc.values[i / 2][j] *= factor, acc.values[i / 2][j + 1] *= factor;
    }
  }
}

template <class Config, class Loader, class Gatherer>
struct UnpackingMainloop : Mainloop<Config, Loader, Gatherer> {
  using Base = Mainloop<Config, Loader, Gatherer>;

  template <class Acc, class F>
  __device__ __forceinline__ static void multiply(const typename Base::Params& params,
                                                  typename Base::Pipe pipeline, const Tile& tile,
                                                  Acc& acc, F nearly_done) {
    using Unpack = Unpacker<Element, Config::kFormat>;
    const auto& layout = params.loader.features;
    const int warp = threadIdx.x % kWarpgroupThreads / 32;
    const int steps = divide_up(tile.depth, Config::kStageDepth);
    acc.for_each([](float& value, int, int) { value = 0; });
    acc.fence();

    int held = -1;  // the stage before this one, which the MMAs in flight may be reading
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      pipeline.wait();
      if (step == steps - 1) nearly_done();
      const auto* slabs =
          reinterpret_cast<const typename PackedFeatures<Config>::Slab*>(pipeline.stage().features);
      Unpack unpackers[Acc::kSlabs];
      uint4 pieces[Acc::kSlabs];
#pragma unroll
      for (int k = 0; k < Config::kStageDepth; k += kSliceDepth) {
        const int slice = k / kSliceDepth;
        constexpr int kGroup = Unpack::kSmallestGroup;
        if (k == 0 || (k % kGroup == 0 &&
                       (Unpack::kFixedGroup || 1 << layout.weights.group_shift == kGroup))) {
#pragma unroll
          for (int i = 0; i < Acc::kSlabs; ++i) {
            unpackers[i].set_group(slabs[i].scales[warp][k / kGroup],
                                   slabs[i].zeros[warp][k / kGroup],
                                   !Config::kSymmetric && layout.weights.zeros);
          }
        }
        uint32_t a[Acc::kSlabs][4];
#pragma unroll
        for (int i = 0; i < Acc::kSlabs; ++i) {
          if (slice % Unpack::kPieceSlices == 0) {
            pieces[i] = Unpack::part_of(slabs[i].values[warp][slice / Unpack::kPieceSlices]);
          }
          unpackers[i].template slice<Config::kSymmetric>(pieces[i], slice % Unpack::kPieceSlices,
                                                          a[i]);
#pragma unroll
          for (uint32_t& word : a[i]) cute::warpgroup_fence_operand(word);
        }
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < Acc::kSlabs; ++i) {
          fma<Acc::kWidth>(a[i], Base::describe_columns(pipeline.stage(), slice), acc.values[i],
                           std::make_index_sequence<Acc::kValues>{});
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (slice == 0 && held >= 0) pipeline.release(held);
      }
      held = pipeline.index();
      pipeline.advance();
    }
    if (steps == 0) nearly_done();
    cute::warpgroup_wait<0>();
    acc.fence();
    if (held >= 0) pipeline.release(held);
    if (Unpack::kHeadBytes == 0 || steps == 0) return;
    Tile own = tile;
    PackedFeatures<Config>::split(layout, own);
    scale_by_heads<Unpack>(layout.weights, layout.slabs, own, acc);
  }

 private:
  using Element = typename Config::Element;

  template <int Width, size_t... I>
  __device__ __forceinline__ static void fma(const uint32_t (&a)[4], uint64_t b, float* values,
                                             std::index_sequence<I...>) {
    using Shape = cute::Shape<cute::Int<kSlab>, cute::Int<Width>, cute::_16>;
    using Op = decltype(cute::SM90::GMMA::rs_op_selector<Element, Element, float, Shape>());
    Op::fma(a[0], a[1], a[2], a[3], b, values[I]...);
  }
};

}  // namespace grouped_gemm
