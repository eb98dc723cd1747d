// What happens to a finished tile: add the expert's bias, if there is one, and store it.
#pragma once

#include "cutlass_extensions/epilogue/staged_store.cuh"

namespace grouped_gemm {

template <class Config>
class BiasEpilogue {
 public:
  using Store = StagedStore<Config>;
  using Storage = typename Store::Storage;

  struct Params {
    typename Store::Params store;
    const typename Config::Element* bias;  // [groups, features], or null
    int64_t group_stride, feature_stride;
    int groups, features;
  };

  __device__ BiasEpilogue(Storage& storage, int consumer) : store_(storage, consumer) {}

  template <class Acc>
  __device__ __forceinline__ void finish(const Params& params, const Tile& tile, Acc& acc) {
    if constexpr (Config::kRagged == Ragged::kRows) {
      if (params.bias && tile.group < params.groups) add_bias(params, tile, acc);
    }
    store_.store(params.store, tile, acc);
  }

 private:
  template <class Acc>
  __device__ __forceinline__ static void add_bias(const Params& params, const Tile& tile,
                                                  Acc& acc) {
    const auto* row = params.bias + tile.group * params.group_stride;
    float bias[Acc::kSlabs][2];
#pragma unroll
    for (int i = 0; i < 2 * Acc::kSlabs; ++i) {
      const int feature = tile.feature + i / 2 * kSlab + thread_feature() + i % 2 * 8;
      bias[i / 2][i % 2] =
          static_cast<float>(row[lesser(feature, params.features - 1) * params.feature_stride]);
    }
    acc.for_each([&](float& value, int slab, int half) { value += bias[slab][half]; });
  }

  Store store_;
};

}  // namespace grouped_gemm
