// The mainloop over quantised weights. Each consumer unpacks its own slab into registers, from
// which wgmma takes it. One batch of slices is unpacked while the one before it is multiplied.
#pragma once

#include "cutlass_extensions/mainloop/mainloop.cuh"
#include "cutlass_extensions/mainloop/packed_features.cuh"
#include "cutlass_extensions/quantized/unpack.cuh"

namespace grouped_gemm {

template <class Config, class Loader, class Gatherer>
struct UnpackingMainloop : Mainloop<Config, Loader, Gatherer> {
  using Base = Mainloop<Config, Loader, Gatherer>;

  static constexpr bool kTakesTurns = false;

  template <class Acc, class Turns>
  __device__ __forceinline__ static void multiply(const typename Base::Params& params,
                                                  typename Base::Pipe& pipeline, const Tile& tile,
                                                  Acc& acc, const Turns&) {
    static_assert(Acc::kSlabs == 1);
    const auto& layout = params.loader.features;
    acc.for_each([](float& value, int, int) { value = 0; });
    acc.fence();
    if (tile.depth == 0) return;

    // One of these has the depth. As branches, or with a third, ptxas would serialise the MMAs.
    constexpr int kChunkGroup = Unpack::kFixedGroup ? Unpack::kSmallestGroup : kChunk;
    const bool chunks = kIsNarrow<Acc> && pipeline.shape.lines() > 1 &&
                        1 << layout.weights.group_shift >= kChunkGroup;
    run<Config::kLineDepth, Unpack::kSmallestGroup>(layout, pipeline, !chunks * tile.depth, acc);
    if constexpr (kIsNarrow<Acc>)
      run<kChunk, kChunkGroup>(layout, pipeline, chunks * tile.depth, acc);
    Features::scale_by_heads(layout, tile, acc);
  }

 private:
  using Features = PackedFeatures<Config>;
  using Unpack = typename Features::Unpack;

  // Under a narrow tile, a warp's own latency sets the pace. So it reads two lines' weights at
  // once, and starts its MMAs in pairs.
  static constexpr int kChunk = 2 * Config::kLineDepth;
  template <class Acc>
  static constexpr bool kIsNarrow = Acc::kWidth <= Config::kWidestDeep;

  // It takes kDepth at a time, and past the depth a stage has zeros. The scales change at most once
  // in each GroupDepth.
  template <int kDepth, int GroupDepth, class Acc>
  __device__ __forceinline__ static void run(const typename Features::Params& layout,
                                             typename Base::Pipe& pipeline, int depth, Acc& acc) {
    constexpr int kBatch = kDepth / Config::kLineDepth;
    const typename Features::Strip strip(layout, Acc::block_slab(0));
    const int stage_depth = pipeline.shape.stage_depth();
    const int line_bytes = pipeline.shape.max_width() * kLineBytes;
    int held = -1;  // the stage before this one, which the MMAs in flight may be reading
#pragma unroll 1
    for (; depth > 0; depth -= stage_depth) {
      pipeline.wait();
      auto [features, columns] = pipeline.stage();
      const int end = kIsNarrow<Acc> ? lesser(depth, stage_depth) : kDepth;
#pragma unroll 1
      for (int first = 0; first < end; first += kDepth) {
        uint4 pieces[kDepth / Unpack::kPieceDepth];
        Unpack groups[kDepth / GroupDepth];
#pragma unroll
        for (int k = 0; k < kDepth; k += Unpack::kPieceDepth) {
          pieces[k / Unpack::kPieceDepth] = Unpack::part_of(strip.values(features, first + k));
        }
#pragma unroll
        for (int k = 0; k < kDepth; k += GroupDepth) {
          groups[k / GroupDepth].set_group(strip.scales(features, first, k),
                                           strip.zeros(features, first, k),
                                           !Config::kSymmetric && layout.weights.zeros);
        }
#pragma unroll
        for (int k = 0; k < kDepth; k += kBatch * kSliceDepth) {
          uint32_t a[kBatch][4];
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            const int at = k + i * kSliceDepth;
            groups[at / GroupDepth].template slice<Config::kSymmetric>(
                pieces[at / Unpack::kPieceDepth], at % Unpack::kPieceDepth / kSliceDepth, a[i]);
#pragma unroll
            for (uint32_t& word : a[i]) cute::warpgroup_fence_operand(word);
          }
          const char* line = columns + k / Config::kLineDepth * line_bytes;
          cute::warpgroup_arrive();
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            const int slice = k % Config::kLineDepth / kSliceDepth + i;
            Base::mma(a[i], Base::describe_columns(line, slice), acc.values[0]);
          }
          cute::warpgroup_commit_batch();
          cute::warpgroup_wait<1>();
          if (k == 0 && first == 0 && held >= 0) pipeline.release(held);
        }
        columns += kDepth / Config::kLineDepth * line_bytes;
      }
      held = pipeline.index();
      pipeline.advance();
    }
    cute::warpgroup_wait<0>();
    acc.fence();
    if (held >= 0) pipeline.release(held);
  }
};

}  // namespace grouped_gemm
