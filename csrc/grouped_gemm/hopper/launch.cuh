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
  tiling.shape.choose(widest, most_depth, [&](int depth) {
    return std::max<int>(feature_bytes(depth),
                         problem.factor.data ? Config::kSlabs * kSlabBytes : 0);
  });
  return tiling;
}

// Gives the tiles one more stage, if the problem has an adapter.
template <class Config>
typename AdapterLoader<Config>::Params add_adapter(const Problem& problem, const SlabMap& slabs,
                                                   Tiling<Config>& tiling) {
  if (!problem.factor.data) return {};
  const Stack factor = Config::kDepthMajorFeatures ? problem.factor.transposed() : problem.factor;
  if (!Config::kAdapts || problem.factor.rows > kSlab ||
      (factor.columns > 1 && factor.column_stride != 1)) {
    throw std::logic_error("the plan gave the kernel an adapter that it cannot take");
  }
  const int depth = tiling.shared;
  tiling.shared = tiling.shape.steps(depth) * tiling.shape.stage_depth() + 1;
  return {{stacked_map(factor, kSlab), slabs},
          ragged_map(problem.projected, AdapterLoader<Config>::kBoxRows),
          depth};
}

template <class Config, class Features, template <class...> class Loop, class Store,
          Halves halves = Halves::kNone>
void launch_with(const Problem& problem, const Gather& gather, Tiling<Config> tiling,
                 const typename Features::Params& weights, const typename Store::Params& store,
                 const SlabMap& slabs) {
  using Loader = TmaLoader<Config, Features>;
  using K = Kernel<Config, Scheduler<Config, halves>, Loop<Config, Loader, GatherLoader<Config>>,
                   Epilogue<Config, Store>>;
  const Bias bias{problem.bias.data,
                  problem.bias.row_stride,
                  problem.bias.column_stride,
                  tiling.groups,
                  static_cast<int>(problem.bias.columns),
                  slabs};
  const auto adapter = add_adapter(problem, slabs, tiling);
  Claims* claims = tiling.has_few_tiles(problem.sms) ? nullptr : zeroed_claims(problem);
  typename Loader::Params loader{weights};
  for (int i = 0; Loader::kLoadsColumns && i < Loader::kColumnMaps; ++i) {
    if (i > 0 && i * Config::kWidthStep >= lesser(tiling.shape.max_width(), tiling.rows)) break;
    loader.columns[i] = ragged_map(problem.a, Loader::column_box(tiling.shape, i));
  }
  const typename K::Params params{{loader, gather_params<Config>(problem, gather), adapter},
                                  {store, bias},
                                  {tiling, problem.group_sizes(tiling.rows), claims},
                                  problem.head_start};
  const PersistentKernel kernel{reinterpret_cast<const void*>(hopper_grouped_gemm<K>),
                                K::kClusterSize,
                                K::kThreads,
                                sizeof(typename K::Storage),
                                1,
                                true};
  launch_persistent(kernel, &params, tiling.most_tiles(), problem);
}

template <class Config, class Store, Halves halves>
void launch(const Problem& problem, const Gather& gather, const typename Store::Params& store,
            const SlabMap& slabs, int features) {
  typename PlainFeatures<Config>::Params b{{}, slabs};
  if (Config::kGathered != Operand::kFeatures) {
    const auto map = problem.trans_a ? ragged_map : stacked_map;
    b.map = map(Config::kDepthMajorFeatures ? problem.b.transposed() : problem.b, kSlab);
  }
  launch_with<Config, PlainFeatures<Config>, Mainloop, Store, halves>(
      problem, gather, tiling_of<Config>(problem, gather, features), b, store, slabs);
}

template <class Config>
void launch_plain(const Problem& problem, const Gather& gather) {
  using Store = StagedStore<Config>;
  const auto map = problem.trans_a ? stacked_map : ragged_map;
  constexpr Halves kHalves = Config::kGatherWarps ? Halves::kNone : Halves::kBySlab;
  launch<Config, Store, kHalves>(problem, gather,
                                 {map(problem.out, Store::kBoxRows), problem.accumulate},
                                 SlabMap::plain(), problem.out.columns);
}

// Calls f with the kind of a product of ragged rows, as a constant.
template <class F>
void with_product(const Problem& problem, F f) {
  if (problem.b.column_stride == 1)
    return f(std::integral_constant<Product, Product::kWeightsKN>{});
  f(std::integral_constant<Product, Product::kWeightsNK>{});
}

template <class Element, class Output>
void launch_product(const Problem& problem, const Gather& gather) {
  constexpr Product kGradient = Product::kWeightGradient;
  auto run = [&](auto config) { launch_plain<decltype(config)>(problem, gather); };
  if (gather.slots.data && gather.of_b) {
    run(KernelConfig<Element, Output, kGradient, Operand::kFeatures>{});
  } else if (gather.slots.data) {
    run(KernelConfig<Element, Output, kGradient, Operand::kColumns>{});
  } else if (problem.trans_a) {
    run(KernelConfig<Element, Output, kGradient>{});
  } else {
    with_product(problem, [&](auto product) { run(KernelConfig<Element, Output, product()>{}); });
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
