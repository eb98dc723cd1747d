// Turns a Problem into the Hopper kernel's parameters, and launches it.
#pragma once

#include "cutlass_extensions/epilogue/epilogue.cuh"
#include "cutlass_extensions/epilogue/staged_store.cuh"
#include "cutlass_extensions/kernel/kernel.cuh"
#include "cutlass_extensions/mainloop/gather_loader.cuh"
#include "cutlass_extensions/mainloop/mainloop.cuh"
#include "cutlass_extensions/mainloop/tma_loader.cuh"
#include "cutlass_extensions/scheduler/scheduler.cuh"
#include "grouped_gemm/hopper/hopper.hpp"
#include "grouped_gemm/hopper/tensor_map.hpp"
#include "grouped_gemm/runtime/element.hpp"
#include "grouped_gemm/runtime/persistent.hpp"
#include "grouped_gemm/runtime/platform.hpp"

namespace grouped_gemm::hopper {

template <class Config>
typename GatherLoader<Config>::Params gather_params(const Problem& problem, const Gather& gather) {
  const Stack& source = gather.of_b ? problem.b : problem.a;
  if (gather.slots.data && source.columns % 8) {
    throw std::logic_error("a gathering load would read past the end of a token");
  }
  const unsigned row_vectors = gather.row_bytes(source) / GatherLoader<Config>::kVectorBytes;
  if (source.rows * row_vectors >> 32) throw std::logic_error("the tokens span 64 GiB or more");
  return {static_cast<const char*>(source.data), row_vectors, static_cast<int>(source.columns),
          static_cast<const int*>(gather.slots.data),
          cutlass::FastDivmod(std::max(gather.top_k, 1))};
}

inline Claims* zeroed_claims(const Problem& problem) {
  static_assert(sizeof(Claims) * Counters::kCount == Counters::kBytes);
  if (void* all = problem.counters->to_zero()) {
    check(cudaMemsetAsync(all, 0, Counters::kBytes, static_cast<cudaStream_t>(problem.stream)),
          "zeroing the tile counters");
  }
  return static_cast<Claims*>(problem.counters->take());
}

// `features` counts them as tiles do, which for paired slabs is not quite as b does.
template <class Config>
Tiling<Config> tiling_of(const Problem& problem, const Gather& gather, int features) {
  const int rows = gather.slots.data ? gather.slots.columns : problem.a.rows;
  return {problem.extents(rows, features, problem.a.columns)};
}

// Likewise for packed weights. The last two are as for KernelConfig::choose.
template <class Config, class F>
Tiling<Config> tiling_of(const Problem& problem, const Gather& gather, int features, int most_depth,
                         F feature_bytes) {
  Tiling<Config> tiling = tiling_of<Config>(problem, gather, features);
  const int clusters =
      divide_up(std::max(problem.sms - problem.reserved_sms, 1), Config::kClusterSize);
  int widest = tiling.likely_width();
  if (tiling.groups == 1) widest = lesser(widest, tiling.best_width(clusters));
  tiling.shape.choose(widest, most_depth, feature_bytes);
  return tiling;
}

template <class Config, class Features, template <class...> class Loop, class Store>
void launch_with(const Problem& problem, const Gather& gather, const Tiling<Config>& tiling,
                 const typename Features::Params& weights, const typename Store::Params& store,
                 const SlabMap& slabs) {
  using Loader = TmaLoader<Config, Features>;
  constexpr bool kHalves = std::is_same_v<Features, PlainFeatures<Config>> &&
                           std::is_same_v<Store, StagedStore<Config>> && Config::kGatherWarps == 0;
  using K = Kernel<Config, Scheduler<Config, kHalves>, Loop<Config, Loader, GatherLoader<Config>>,
                   Epilogue<Config, Store>>;
  const Bias bias{problem.bias.data,
                  problem.bias.row_stride,
                  problem.bias.column_stride,
                  tiling.groups,
                  static_cast<int>(problem.bias.columns),
                  slabs};
  Claims* claims = tiling.has_few_tiles(problem.sms) ? nullptr : zeroed_claims(problem);
  typename Loader::Params loader{weights};
  for (int i = 0; Loader::kLoadsColumns && i < Loader::kColumnMaps; ++i) {
    if (i * Config::kWidthStep >= tiling.shape.max_width()) break;
    loader.columns[i] = ragged_map(problem.a, Loader::column_box(tiling.shape, i));
  }
  const typename K::Params params{{loader, gather_params<Config>(problem, gather)},
                                  {store, bias},
                                  {tiling, problem.group_sizes(tiling.rows), claims}};
  const PersistentKernel kernel{reinterpret_cast<const void*>(hopper_grouped_gemm<K>),
                                K::kClusterSize,
                                K::kThreads,
                                sizeof(typename K::Storage),
                                1,
                                true};
  launch_persistent(kernel, &params, tiling.most_tiles(), problem);
}

template <class Config, class Store>
void launch(const Problem& problem, const Gather& gather, const typename Store::Params& store,
            const SlabMap& slabs, int features) {
  typename PlainFeatures<Config>::Params b{{}, slabs};
  if (Config::kGathered != Operand::kFeatures) {
    const auto map = problem.trans_a ? ragged_map : stacked_map;
    b.map = map(Config::kDepthMajorFeatures ? problem.b.transposed() : problem.b, kSlab);
  }
  launch_with<Config, PlainFeatures<Config>, Mainloop, Store>(
      problem, gather, tiling_of<Config>(problem, gather, features), b, store, slabs);
}

template <class Element, class Output, Product product, Operand gathered = Operand::kNone>
void launch_plain(const Problem& problem, const Gather& gather) {
  using Config = KernelConfig<Element, Output, product, gathered>;
  using Store = StagedStore<Config>;
  const auto map = problem.trans_a ? stacked_map : ragged_map;
  launch<Config, Store>(problem, gather, {map(problem.out, Store::kBoxRows), problem.accumulate},
                        SlabMap::plain(), problem.out.columns);
}

template <class Element, class Output>
void launch_product(const Problem& problem, const Gather& gather) {
  if (gather.slots.data && gather.of_b) {
    launch_plain<Element, Output, Product::kWeightGradient, Operand::kFeatures>(problem, gather);
  } else if (gather.slots.data) {
    launch_plain<Element, Output, Product::kWeightGradient, Operand::kColumns>(problem, gather);
  } else if (problem.trans_a) {
    launch_plain<Element, Output, Product::kWeightGradient>(problem, gather);
  } else if (problem.b.column_stride == 1) {
    launch_plain<Element, Output, Product::kWeightsKN>(problem, gather);
  } else {
    launch_plain<Element, Output, Product::kWeightsNK>(problem, gather);
  }
}

template <DType dtype>
void Products<dtype>::gmm(const Problem& problem, const Gather& gather) {
  using Element = ElementOf<dtype>;
  if (problem.out.dtype == DType::kFloat32) {
    launch_product<Element, float>(problem, gather);
  } else {
    launch_product<Element, Element>(problem, gather);
  }
}

}  // namespace grouped_gemm::hopper
