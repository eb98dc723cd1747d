// Turns a Problem into the Hopper kernel's parameters, and launches it.
#pragma once

#include "cutlass_extensions/epilogue/bias_epilogue.cuh"
#include "cutlass_extensions/kernel/kernel.cuh"
#include "cutlass_extensions/mainloop/mainloop.cuh"
#include "cutlass_extensions/mainloop/tma_loader.cuh"
#include "cutlass_extensions/scheduler/scheduler.cuh"
#include "grouped_gemm/persistent.hpp"
#include "grouped_gemm/platform.hpp"
#include "grouped_gemm/tensor_map.hpp"

namespace grouped_gemm::hopper {

template <class Config>
typename TmaLoader<Config>::Params loader_params(const Problem& problem) {
  using Loader = TmaLoader<Config>;
  typename Loader::Params params;
  Stack b = problem.b;
  if (Config::kDepthMajorFeatures) b = b.transposed();
  params.features = (problem.trans_a ? ragged_map : stacked_map)(b, Loader::kFeatureBox);
  for (int i = 0; i < Loader::kColumnMaps; ++i) {
    params.columns[i] = ragged_map(problem.a, Loader::column_box(i));
  }
  return params;
}

template <class Config>
typename BiasEpilogue<Config>::Params epilogue_params(const Problem& problem) {
  const auto map = problem.trans_a ? stacked_map : ragged_map;
  return {{map(problem.out, StagedStore<Config>::kBoxRows), problem.accumulate},
          static_cast<const typename Config::Element*>(problem.bias.data),
          problem.bias.row_stride,
          problem.bias.column_stride,
          static_cast<int>(problem.groups()),
          static_cast<int>(problem.out.columns)};
}

template <class Config>
void launch(const Problem& problem) {
  using K =
      Kernel<Config, Scheduler<Config>, Mainloop<Config, TmaLoader<Config>>, BiasEpilogue<Config>>;
  const Extents extents{static_cast<int>(problem.groups()), static_cast<int>(problem.a.rows),
                        static_cast<int>(problem.out.columns), static_cast<int>(problem.a.columns),
                        problem.accumulate};
  const Tiling<Config> tiling{extents};
  int* counter = static_cast<int*>(problem.scratch);
  const typename K::Params params{loader_params<Config>(problem),
                                  epilogue_params<Config>(problem),
                                  {tiling, problem.group_sizes(), counter}};
  const PersistentKernel kernel{reinterpret_cast<const void*>(hopper_grouped_gemm<K>),
                                K::kClusterSize, K::kThreads, sizeof(typename K::Storage)};

  check(cudaMemsetAsync(counter, 0, sizeof(int), static_cast<cudaStream_t>(problem.stream)),
        "zeroing the tile counter");
  launch_persistent(kernel, &params, tiling.most_tiles(), problem);
}

template <class Element, class Output>
void launch_product(const Problem& problem) {
  if (problem.trans_a) {
    launch<KernelConfig<Element, Output, Product::kWeightGradient>>(problem);
  } else if (problem.b.column_stride == 1) {
    launch<KernelConfig<Element, Output, Product::kWeightsKN>>(problem);
  } else {
    launch<KernelConfig<Element, Output, Product::kWeightsNK>>(problem);
  }
}

template <class Element>
void launch_element(const Problem& problem) {
  if (problem.out.dtype == DType::kFloat32) {
    launch_product<Element, float>(problem);
  } else {
    launch_product<Element, Element>(problem);
  }
}

}  // namespace grouped_gemm::hopper
