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
                                                  typename Base::Pipe pipeline, const Tile& tile,
                                                  Acc& acc, const Turns&) {
    static_assert(Acc::kSlabs == 1);
    const auto& layout = params.loader.features;
    acc.for_each([](float& value, int, int) { value = 0; });
    acc.fence();
    if (tile.depth == 0) return;

    int held = -1;  // the stage before this one, which the MMAs in flight may be reading
#pragma unroll 1
    for (int left = tile.depth; left > 0; left -= pipeline.shape.stage_depth()) {
      pipeline.wait();
      const char* slab = pipeline.stage().features + Acc::block_slab(0) * layout.slab.bytes;
      const char* columns = pipeline.stage().columns;
#pragma unroll 1
      for (int k = 0; k < lesser(left, pipeline.shape.stage_depth()); k += Config::kLineDepth) {
        multiply_line(layout, slab, columns, k, acc, [&] {
          if (k == 0 && held >= 0) pipeline.release(held);
        });
        columns += pipeline.shape.max_width() * kLineBytes;
      }
      held = pipeline.index();
      pipeline.advance();
    }
    cute::warpgroup_wait<0>();
    acc.fence();
    pipeline.release(held);
    Features::scale_by_heads(layout, tile, acc);
  }

 private:
  using Features = PackedFeatures<Config>;
  using Unpack = typename Features::Unpack;

  // A line's depth, from `first` of its stage on. Calls earlier_done() when only its own MMAs run.
  template <class Acc, class F>
  __device__ __forceinline__ static void multiply_line(const typename Features::Params& layout,
                                                       const char* slab, const char* columns,
                                                       int first, Acc& acc, F earlier_done) {
    constexpr int kBatch = Acc::kWidth <= 128 ? 2 : 1, kGroup = Unpack::kSmallestGroup;
    const int shift = layout.weights.group_shift;
    const auto line = Features::strip_from(layout, slab, first);
    Unpack unpacker;
    uint4 piece;
#pragma unroll
    for (int batch = 0; batch < Base::kSlices; batch += kBatch) {
      uint32_t a[kBatch][4];
#pragma unroll
      for (int slice = batch; slice < batch + kBatch; ++slice) {
        const int k = slice * kSliceDepth;
        if (k == 0 || (k % kGroup == 0 && (Unpack::kFixedGroup || 1 << shift == kGroup))) {
          unpacker.set_group(line.scales + k / kGroup * Unpack::kGroupBytes,
                             line.zeros + k / kGroup * kStrip,
                             !Config::kSymmetric && layout.weights.zeros);
        }
        if (slice % Unpack::kPieceSlices == 0) {
          piece = Unpack::part_of(line.values + slice / Unpack::kPieceSlices * kPieceBytes);
        }
        unpacker.template slice<Config::kSymmetric>(piece, slice % Unpack::kPieceSlices,
                                                    a[slice - batch]);
#pragma unroll
        for (uint32_t& word : a[slice - batch]) cute::warpgroup_fence_operand(word);
      }
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        Base::mma(a[i], Base::describe_columns(columns, batch + i), acc.values[0]);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (batch == 0) earlier_done();
    }
  }
};

}  // namespace grouped_gemm
