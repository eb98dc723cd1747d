// The mainloop over quantised weights. Each consumer unpacks its own slab into registers, from
// which wgmma takes it. One slice is unpacked while the one before it is multiplied.
#pragma once

#include "cutlass_extensions/mainloop/mainloop.cuh"
#include "cutlass_extensions/mainloop/packed_features.cuh"
#include "cutlass_extensions/quantized/unpack.cuh"

namespace grouped_gemm {

template <class Config, class Loader, class Gatherer>
struct UnpackingMainloop : Mainloop<Config, Loader, Gatherer> {
  using Base = Mainloop<Config, Loader, Gatherer>;

  // The consumers take no turns, so nothing is called when the tile is nearly done.
  template <class Acc, class F>
  __device__ __forceinline__ static void multiply(const typename Base::Params& params,
                                                  typename Base::Pipe pipeline, const Tile& tile,
                                                  Acc& acc, F) {
    static_assert(Acc::kSlabs == 1);
    const auto& layout = params.loader.features;
    const int steps = divide_up(tile.depth, Config::kStageDepth);
    acc.for_each([](float& value, int, int) { value = 0; });
    acc.fence();
    if (steps == 0) return;

    int held = -1;  // the stage before this one, which the MMAs in flight may be reading
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      pipeline.wait();
      const auto& slab = reinterpret_cast<const typename Features::Slab*>(
          pipeline.stage().features)[Acc::block_slab(0)];
      Unpack unpacker;
      uint4 piece;
#pragma unroll
      for (int slice = 0; slice < Base::kSlices; ++slice) {
        constexpr int kGroup = Unpack::kSmallestGroup;
        const int k = slice * kSliceDepth;
        if (k == 0 || (k % kGroup == 0 &&
                       (Unpack::kFixedGroup || 1 << layout.weights.group_shift == kGroup))) {
          unpacker.set_group(slab.scales[warp()][k / kGroup], slab.zeros[warp()][k / kGroup],
                             !Config::kSymmetric && layout.weights.zeros);
        }
        if (slice % Unpack::kPieceSlices == 0) {
          piece = Unpack::part_of(slab.values[warp()][slice / Unpack::kPieceSlices]);
        }
        uint32_t a[4];
        unpacker.template slice<Config::kSymmetric>(piece, slice % Unpack::kPieceSlices, a);
#pragma unroll
        for (uint32_t& word : a) cute::warpgroup_fence_operand(word);
        cute::warpgroup_arrive();
        fma<Acc::kWidth>(a, Base::describe_columns(pipeline.stage(), slice), acc.values[0],
                         std::make_index_sequence<Acc::kValues>{});
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (slice == 0 && held >= 0) pipeline.release(held);
      }
      held = pipeline.index();
      pipeline.advance();
    }
    cute::warpgroup_wait<0>();
    acc.fence();
    pipeline.release(held);
    if constexpr (Unpack::kHeadBytes > 0) scale_by_heads(layout, tile, acc);
  }

 private:
  using Element = typename Config::Element;
  using Features = PackedFeatures<Config>;
  using Unpack = typename Features::Unpack;

  __device__ static int warp() { return threadIdx.x % kWarpgroupThreads / 32; }

  // Applies the factors that a format keeps for whole features.
  template <class Acc>
  __device__ __forceinline__ static void scale_by_heads(const typename Features::Params& layout,
                                                        Tile tile, Acc& acc) {
    Features::split(layout, tile);
    const int feature = layout.slabs.feature(tile, Acc::block_slab(0));
    const int64_t strip = layout.weights.strip(tile.group, feature / kStrip + warp());
    const float factors[] = {Unpack::factor(layout.weights, strip, 0),
                             Unpack::factor(layout.weights, strip, 1)};
    acc.for_each([&](float& value, int, int half) { value *= factors[half]; });
  }

  template <int Width, size_t... I>
  __device__ __forceinline__ static void fma(const uint32_t (&a)[4], uint64_t b, float* values,
                                             std::index_sequence<I...>) {
    using Shape = cute::Shape<cute::Int<kSlab>, cute::Int<Width>, cute::_16>;
    using Op = decltype(cute::SM90::GMMA::rs_op_selector<Element, Element, float, Shape>());
    Op::fma(a[0], a[1], a[2], a[3], b, values[I]...);
  }
};

}  // namespace grouped_gemm
