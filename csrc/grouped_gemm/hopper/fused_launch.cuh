// Launches the Hopper kernel with the epilogues of a fused MLP.
#pragma once

#include "cutlass_extensions/epilogue/activate.cuh"
#include "cutlass_extensions/epilogue/differentiate.cuh"
#include "cutlass_extensions/epilogue/differentiate_dense.cuh"
#include "grouped_gemm/hopper/launch.cuh"

namespace grouped_gemm::hopper {

template <class Element, class Visitor, bool IsDense = false>
void launch_visitor(const Problem& problem, const Gather& gather,
                    const typename Visitor::Params& params, const SlabMap& slabs, int features) {
  auto run = [&](auto config) {
    using Config = decltype(config);
    // The dense derivative keeps a sum for each whole tile's columns.
    constexpr Halves kHalves = IsDense ? Halves::kNone : Halves::kByColumns;
    launch<Config, RowStore<Config, Visitor>, kHalves>(problem, gather, params, slabs, features);
  };
  with_product(problem, [&](auto product) {
    constexpr Product kProduct = decltype(product)::value;
    if constexpr (!IsDense) {
      if (gather.slots.data)
        return run(KernelConfig<Element, Element, kProduct, Operand::kColumns>{});
    }
    run(KernelConfig<Element, Element, kProduct>{});
  });
}

inline Rows rows_of(const Stack& matrix, int64_t width) {
  return {static_cast<uint16_t*>(matrix.data), static_cast<int>(width)};
}

// Activate's parameters for a product of n features, and how many its tiles must cover.
struct Activated {
  Activated(const Activation& activation, int n, const Stack& pre, const Stack& out,
            const Stack& row_weights) {
    const int width = out.columns;
    SlabMap slabs = SlabMap::plain();
    if (activation.gate == Gate::kGateFirst) slabs = SlabMap::paired(0, width);
    if (activation.gate == Gate::kUpFirst) slabs = SlabMap::paired(width, 0);
    features = slabs.shift ? 2 * divide_up(width, kSlab) * kSlab : n;
    params = {activation, slabs, rows_of(pre, n), rows_of(out, width),
              static_cast<const float*>(row_weights.data)};
  }

  ActivateParams params;
  int features;
};

// Differentiate's parameters for a product of `width` features.
template <class Element>
typename Differentiate<Element>::Params differentiated(const Problem& problem, int width,
                                                       const Activation& activation,
                                                       const Stack& pre, const Stack& row_weights,
                                                       const Stack& grad_pre, const Stack& scaled) {
  return {ragged_map(pre, kWidestTile),
          activation,
          rows_of(pre, pre.columns),
          rows_of(grad_pre, pre.columns),
          rows_of(scaled, width),
          static_cast<const float*>(row_weights.data),
          static_cast<float*>(problem.out.data),
          pre.rows};
}

template <DType dtype>
void Products<dtype>::activate(const Problem& problem, const Gather& gather,
                               const Activation& activation, const Stack& pre,
                               const Stack& row_weights) {
  using Element = ElementOf<dtype>;
  const Activated a(activation, problem.b.columns, pre, problem.out, row_weights);
  launch_visitor<Element, Activate<Element>>(problem, gather, a.params, a.params.slabs, a.features);
}

template <DType dtype>
void Products<dtype>::differentiate(const Problem& problem, const Gather& gather,
                                    const Activation& activation, const Stack& pre,
                                    const Stack& row_weights, const Stack& grad_pre,
                                    const Stack& scaled) {
  const int width = problem.b.columns;
  using Element = ElementOf<dtype>;
  launch_visitor<Element, Differentiate<Element>>(
      problem, gather,
      differentiated<Element>(problem, width, activation, pre, row_weights, grad_pre, scaled),
      SlabMap::plain(), width);
}

template <DType dtype>
void Products<dtype>::differentiate_dense(const Problem& problem, const Activation& activation,
                                          const Stack& pre, const Stack& grad_pre) {
  launch_visitor<ElementOf<dtype>, DifferentiateDense<ElementOf<dtype>>, true>(
      problem, {},
      {ragged_map(pre, kWidestTile), activation, rows_of(pre, pre.columns),
       rows_of(grad_pre, pre.columns), static_cast<float*>(problem.out.data)},
      SlabMap::plain(), pre.columns);
}

}  // namespace grouped_gemm::hopper
