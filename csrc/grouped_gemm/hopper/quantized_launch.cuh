// Launches the Hopper kernel over quantised weights.
#pragma once

#include "cutlass_extensions/mainloop/unpacking_mainloop.cuh"
#include "grouped_gemm/hopper/fused_launch.cuh"

namespace grouped_gemm::hopper {

// Over one of the weights' buffers, with a slab's strips to a box. `columns` counts a strip's.
inline CUtensorMap strips_map(const QuantizedWeights& weights, const void* data, DType dtype,
                              int64_t columns, int box_columns) {
  const Stack strips{const_cast<void*>(data),
                     dtype,
                     weights.matrices,
                     weights.strips,
                     data ? columns : 0,
                     weights.strips * columns,
                     columns,
                     1};
  return unswizzled_map(strips, box_columns, kSlab / kStrip);
}

// The tiling of a product over packed weights, and their loader's parameters.
template <class Config>
auto packed(const Problem& problem, const Gather& gather, const QuantizedWeights& weights,
            const SlabMap& slabs, int features, int splits = 1) {
  using Features = PackedFeatures<Config>;
  using Slab = typename Features::Slab;
  constexpr int kWord = sizeof(typename Features::Word);
  auto tiling = tiling_of<Config>(problem, gather, features, Features::kMostDepth, [&](int depth) {
    return Config::kSlabs * Slab(weights, depth).bytes;
  });
  // A split is whole stages of any ring, so that the ring changes no bit.
  constexpr int kUnit = Features::kMostDepth;
  if (splits > 1) tiling.shared = divide_up(weights.depth, kUnit * splits) * kUnit;
  const Slab slab(weights, tiling.shape.stage_depth());
  const typename Features::Params params{
      strips_map(weights, weights.values, DType::kInt64,
                 int64_t{weights.pieces} * kPieceBytes / kWord, slab.strip_bytes / kWord),
      strips_map(weights, weights.scales, DType::kInt32, weights.scale_bytes / 4,
                 slab.groups * Features::Unpack::kGroupBytes / 4),
      strips_map(weights, weights.zeros, DType::kInt8, weights.groups * kStrip,
                 slab.groups * kStrip),
      slabs,
      slab,
      weights,
      features / splits,
      tiling.shared};
  return std::pair(tiling, params);
}

template <class Config, class Store>
void launch_packed(const Problem& problem, const Gather& gather, const QuantizedWeights& weights,
                   const typename Store::Params& store, const SlabMap& slabs, int features,
                   int splits = 1) {
  const auto [tiling, params] = packed<Config>(problem, gather, weights, slabs, features, splits);
  launch_with<Config, PackedFeatures<Config>, UnpackingMainloop, Store>(problem, gather, tiling,
                                                                        params, store, slabs);
}

template <class Element, Format format, bool Symmetric = false>
void launch_quantized(const Problem& problem, const Gather& gather, const QuantizedProduct& product,
                      int splits) {
  constexpr Product kProduct = Product::kWeightsNK;
  auto plain = [&](auto config) {
    using Store = StagedStore<decltype(config)>;
    launch_packed<decltype(config), Store>(problem, gather, product.weights,
                                           {ragged_map(problem.out, Store::kBoxRows), false},
                                           SlabMap::plain(), problem.out.columns, splits);
  };
  auto activated = [&](auto config) {
    using Config = decltype(config);
    Activated a(product.activation.value_or(Activation{}), product.weights.features, product.pre,
                problem.out, product.row_weights);
    a.params.ending = product.ending, a.params.skips_activation = !product.activation;
    launch_packed<Config, RowStore<Config, Activate<Element, true>>>(
        problem, gather, product.weights, a.params, a.params.slabs, a.features);
  };
  if (product.activation && gather.slots.data) {
    activated(KernelConfig<Element, Element, kProduct, Operand::kColumns, format, Symmetric>{});
  } else if (product.activation || product.ending.any()) {
    activated(KernelConfig<Element, Element, kProduct, Operand::kNone, format, Symmetric>{});
  } else if (problem.out.dtype == DType::kFloat32) {
    plain(KernelConfig<Element, float, kProduct, Operand::kNone, format, Symmetric>{});
  } else {
    plain(KernelConfig<Element, Element, kProduct, Operand::kNone, format, Symmetric>{});
  }
}

template <DType dtype>
void Quantized<dtype>::gmm(const Problem& problem, const Gather& gather,
                           const QuantizedProduct& product, int splits) {
  using Element = ElementOf<dtype>;
  with_format(product.weights.format, [&](auto format) {
    constexpr bool kGains = format() == Format::kInt8 && IntegerUnpacker<Element, 8>::kSplit;
    const auto run = product.weights.zeros ? launch_quantized<Element, format()>
                                           : launch_quantized<Element, format(), kGains>;
    run(problem, gather, product, splits);
  });
}

}  // namespace grouped_gemm::hopper
