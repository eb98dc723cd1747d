// One tile's reduction: loaders fill the pipeline's stages, and wgmma reads them where they lie.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "cutlass_extensions/mainloop/accumulator.cuh"
#include "cutlass_extensions/mainloop/adapter_loader.cuh"
#include "cutlass_extensions/mainloop/pipeline.cuh"

namespace grouped_gemm {

template <class Config, class Loader, class Gatherer>
struct Mainloop {
  using Pipe = Pipeline<Config>;
  using Factor = typename Config::Factor;
  static constexpr int kSliceBytes = 32, kMmaDepth = kSliceBytes / sizeof(Factor);
  static constexpr int kSlices = Config::kLineDepth / kMmaDepth;

  struct Params {
    typename Loader::Params loader;
    typename Gatherer::Params gatherer;
    typename AdapterLoader<Config>::Params adapter;
  };

  __device__ static void gather(const Params& params, const Pipe& pipeline, const Tile& tile) {
    Gatherer::load(params.gatherer, pipeline, tile);
  }

  // Brings the weights of the tile's first steps into L2.
  __device__ static void prefetch(const Params& params, const Config& shape, const Part& tile,
                                  int steps) {
    const int step = shape.stage_depth();
#pragma unroll 1
    for (int k = 0; k < lesser(tile.depth, steps * step); k += step)
      Loader::prefetch(params.loader, tile, k);
  }

  // Calls nearly_done() once, `lead` of the depth before the last stage is loaded.
  template <class F>
  __device__ static void load(const Params& params, Pipe pipeline, const Part& tile, int lead,
                              F nearly_done) {
    const int step = pipeline.shape.stage_depth();
    const int call_at = (pipeline.shape.steps(tile.depth) - 1) * step - lead;
    if (call_at < 0) nearly_done();
#pragma unroll 1
    for (int k = 0; k < tile.depth; k += step) {
      if (Config::kAdapts && k >= params.adapter.after) {
        AdapterLoader<Config>::load(params.adapter, pipeline, tile);
      } else {
        Loader::load(params.loader, pipeline, tile, k);
      }
      pipeline.advance();
      if (k == call_at) nearly_done();
    }
  }

  // A consumer's turn lasts until its tile's last stage has arrived. That also keeps the other from
  // waiting on a stage a whole phase too early.
  static constexpr bool kTakesTurns = true;

  // Sets `acc` to the product.
  template <class Acc, class Turns>
  __device__ __forceinline__ static void multiply(const Params&, Pipe pipeline, const Part& tile,
                                                  Acc& acc, const Turns& turns) {
    turns.wait();
    // Letting the first MMA overwrite an undefined accumulator instead makes ptxas spill it.
    acc.for_each([](float& value, int, int) { value = 0; });
    acc.fence();

    // A ragged depth ends anywhere, so its last stage skips the slices that hold only zeros.
    constexpr bool kShortEnd = Config::kRagged == Ragged::kDepth;
    const int steps = pipeline.shape.steps(tile.depth);
    const int short_end = kShortEnd ? divide_up(tile.depth, kMmaDepth) % kSlices : 0;

    int held = -1;  // the stage that the MMAs in flight are reading
    auto begin = [&](bool last) {
      pipeline.wait();
      if (last) turns.pass();
    };
    auto commit = [&] {
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (held >= 0 && held != pipeline.index()) pipeline.release(held);
      held = pipeline.index();
    };

    auto whole_stages = [&](auto slabs) __attribute__((always_inline)) {
#pragma unroll 1
      for (int step = 0; step < (tile.slabs == slabs ? steps - (short_end > 0) : 0); ++step) {
        begin(step == steps - 1);
        cute::warpgroup_arrive();
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          mmas<decltype(slabs)::value>(pipeline.stage(), tile.skipped, slice, acc);
        }
        commit();
        pipeline.advance();
      }
    };
    whole_stages(cute::Int<1>{});
    whole_stages(cute::Int<Acc::kSlabs>{});
#pragma unroll 1
    for (int slice = 0; slice < short_end; ++slice) {
      if (slice == 0) begin(true);
      cute::warpgroup_arrive();
      mmas<Acc::kSlabs>(pipeline.stage(), 0, slice, acc);  // a slab too many is never stored
      commit();
    }
    if (steps == 0) turns.pass();
    cute::warpgroup_wait<0>();
    acc.fence();
    if (held >= 0) pipeline.release(held);
  }

  // Adds the adapter's stage, which a mainloop over packed weights cannot take as one of its own.
  template <class Acc>
  __device__ __forceinline__ static void adapt(const Pipe& pipeline, int slab, Acc& acc) {
    const auto stage = pipeline.stage();
    pipeline.wait();
    acc.fence();
    cute::warpgroup_arrive();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      mma<typename Config::Element>(describe<Major::K>(stage.features, slab * kSlabBytes, slice),
                                    describe_columns(stage.columns, slice), acc.values[0]);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    acc.fence();
    pipeline.release(pipeline.index());
  }

 protected:
  // Of a slab of them, from that column on, which is a multiple of 8.
  __device__ __forceinline__ static uint64_t describe_columns(const char* columns, int slice,
                                                              int first = 0) {
    return describe<kColumnMajor>(columns, first * kLineBytes, slice);
  }

  // Starts the MMA of one slab and one slice of the depth.
  template <class Type = Factor, int Values>
  __device__ __forceinline__ static void mma(uint64_t features, uint64_t columns,
                                             float (&values)[Values], bool adds = true) {
    using Shape =
        cute::Shape<cute::Int<kSlab>, cute::Int<2 * Values>, cute::Int<kSliceBytes / sizeof(Type)>>;
    using Op = decltype(cute::SM90::GMMA::ss_op_selector<Type, Type, float, Shape, kFeatureMajor,
                                                         kColumnMajor>());
    static_assert(sizeof(typename Op::CRegisters) == sizeof(values));
    fma<Op>(values, adds, std::make_index_sequence<Values>{}, features, columns);
  }

  // Likewise with the features in registers.
  template <int Values>
  __device__ __forceinline__ static void mma(const uint32_t (&a)[4], uint64_t columns,
                                             float (&values)[Values], bool adds = true) {
    using Shape = cute::Shape<cute::Int<kSlab>, cute::Int<2 * Values>, cute::Int<kMmaDepth>>;
    using Op = decltype(cute::SM90::GMMA::rs_op_selector<Factor, Factor, float, Shape>());
    fma<Op>(values, adds, std::make_index_sequence<Values>{}, a[0], a[1], a[2], a[3], columns);
  }

  __device__ __forceinline__ static uint64_t placed(cute::GmmaDescriptor fixed, const char* operand,
                                                    int offset) {
    // The address field has 14 bits, in units of 16 bytes. No offset carries out of it.
    fixed.reg32_[0] += cute::cast_smem_ptr_to_uint(operand) / 16 % (1 << 14) + offset / 16;
    return fixed;
  }

 private:
  using Major = cute::SM90::GMMA::Major;
  static constexpr Major kFeatureMajor = Config::kDepthMajorFeatures ? Major::K : Major::MN;
  static constexpr Major kColumnMajor = Config::kRagged == Ragged::kRows ? Major::K : Major::MN;

  // Describes a slice of an operand laid out as Pipeline::Stage says.
  template <Major major>
  __device__ __forceinline__ static uint64_t describe(const char* operand, int offset, int slice) {
    cute::GmmaDescriptor fixed;
    fixed.bitfield.layout_type_ = static_cast<uint8_t>(cute::SM90::GMMA::LayoutType::B128);
    fixed.bitfield.stride_byte_offset_ = 8 * kLineBytes / 16;
    fixed.bitfield.leading_byte_offset_ = major == Major::K ? 1 : kSlabBytes / 16;
    const int step = major == Major::K ? kSliceBytes : kMmaDepth * kLineBytes;
    return placed(fixed, operand, offset + slice * step);
  }

  template <int Slabs, class Acc>
  __device__ __forceinline__ static void mmas(const typename Pipe::Stage& stage, int first,
                                              int slice, Acc& acc) {
#pragma unroll
    for (int slab = 0; slab < Slabs; ++slab) {
      mma(describe<kFeatureMajor>(stage.features, slab * kSlabBytes, slice),
          describe_columns(stage.columns, slice, first), acc.values[slab]);
    }
  }

  template <class Op, size_t... I, class... Operands>
  __device__ __forceinline__ static void fma(float* values, bool adds, std::index_sequence<I...>,
                                             Operands... operands) {
    using Scale = cute::SM90::GMMA::ScaleOut;
    Op::fma(operands..., values[I]..., adds ? Scale::One : Scale::Zero);
  }
};

}  // namespace grouped_gemm
