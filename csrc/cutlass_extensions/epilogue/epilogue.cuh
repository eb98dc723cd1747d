// What happens to a finished tile: add the expert's bias, if there is one, and hand it to a Store.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "cutlass_extensions/epilogue/staging.cuh"
#include "cutlass_extensions/kernel/turns.cuh"
#include "cutlass_extensions/mainloop/accumulator.cuh"
#include "cutlass_extensions/slab_map.hpp"

namespace grouped_gemm {

struct Bias {
  const void* data;  // [groups, features] of the inputs' type, or null
  int64_t group_stride, feature_stride;
  int groups, features;
  SlabMap slabs;
};

template <class Config, class Store>
class Epilogue {
 public:
  using Storage = Staging;
  using Held = typename Store::Held;

  struct Params {
    typename Store::Params store;
    Bias bias;
  };

  __device__ Epilogue(Staging& staging, int consumer)
      : staging_(staging), consumer_(consumer), turns_(consumer) {}

  // The part that is compiled for each width.
  template <class Acc>
  __device__ __forceinline__ void begin(const Params& params, const Part& tile, Acc& acc,
                                        Held& held) {
    if constexpr (Config::kRagged == Ragged::kRows) {
      if (params.bias.data && tile.group < params.bias.groups) add(params.bias, tile, acc);
    }
    turns_.wait();
    Store::store(params.store, tile, acc, held, staging_, consumer_);
    turns_.pass();
  }

  __device__ __forceinline__ void finish(const Params& params, const Tile& tile, const Held& held) {
    Store::store_held(params.store, tile, held, staging_, consumer_);
  }

  // Called after the last tile.
  __device__ static void drain() {
    if constexpr (Config::kCooperates) cute::tma_store_wait<0>();
  }

 private:
  template <class Acc>
  __device__ __forceinline__ static void add(const Bias& bias, const Tile& tile, Acc& acc) {
    const auto* row =
        static_cast<const typename Config::Element*>(bias.data) + tile.group * bias.group_stride;
    float values[Acc::kSlabs][2];
#pragma unroll
    for (int i = 0; i < 2 * Acc::kSlabs; ++i) {
      const int feature =
          bias.slabs.feature(tile, Acc::block_slab(i / 2)) + thread_feature() + i % 2 * 8;
      values[i / 2][i % 2] =
          static_cast<float>(row[lesser(feature, bias.features - 1) * bias.feature_stride]);
    }
    acc.for_each([&](float& value, int slab, int half) { value += values[slab][half]; });
  }

  Staging& staging_;
  int consumer_;
  Turns<kEpilogueTurn, Store::kTakesTurns> turns_;
};

}  // namespace grouped_gemm
