// Launches the Hopper kernel on the FP8 MMAs, and the casts before it.
#pragma once

#include "cutlass_extensions/fp8/cast.cuh"
#include "cutlass_extensions/fp8/mainloop.cuh"
#include "grouped_gemm/hopper/quantized_launch.cuh"

namespace grouped_gemm::hopper {

template <class Config, class Store>
void launch_fp8(const Problem& problem, const Fp8Operands& operands,
                const typename Store::Params& store, const SlabMap& slabs, int features) {
  using Features = fp8::Features<Config>;
  const QuantizedWeights& weights = operands.weights;
  constexpr int kWords = kPieceBytes / Features::kWordBytes;
  const typename Features::Params params{
      strips_map(weights, weights.values, DType::kInt64, int64_t{weights.pieces} * kWords,
                 Features::kPieces * kWords),
      strips_map(weights, Config::kBlocks ? weights.scales : nullptr, DType::kFloat32,
                 weights.groups * kStrip, kStrip),
      slabs, weights, static_cast<const float*>(operands.row_scales.data)};
  launch_with<Config, Features, fp8::ScalingMainloop, Store>(problem, {}, params, store, slabs,
                                                             features);
}

// Calls f with the configuration that suits the weights' scales.
template <class Element, class Output, class F>
void with_fp8_config(const Fp8Operands& operands, F f) {
  if (operands.weights.groups > 1) return f(fp8::Config<Element, Output, true>{});
  f(fp8::Config<Element, Output, false>{});
}

template <DType dtype>
void Fp8<dtype>::gmm(const Problem& problem, const Fp8Operands& operands) {
  using Element = ElementOf<dtype>;
  auto run = [&](auto config) {
    using Store = StagedStore<decltype(config)>;
    launch_fp8<decltype(config), Store>(problem, operands,
                                        {ragged_map(problem.out, Store::kBoxRows), false},
                                        SlabMap::plain(), problem.out.columns);
  };
  if (problem.out.dtype == DType::kFloat32) return with_fp8_config<Element, float>(operands, run);
  with_fp8_config<Element, Element>(operands, run);
}

template <DType dtype>
void Fp8<dtype>::activate(const Problem& problem, const Fp8Operands& operands,
                          const Activation& activation, const Stack& pre,
                          const Stack& row_weights) {
  using Element = ElementOf<dtype>;
  const Activated<Element> a(activation, operands.weights.features, pre, problem.out, row_weights);
  with_fp8_config<Element, Element>(operands, [&](auto config) {
    using Config = decltype(config);
    launch_fp8<Config, RowStore<Config, Activate<Element>>>(problem, operands, a.params,
                                                            a.params.slabs, a.features);
  });
}

template <DType dtype>
void Fp8<dtype>::differentiate(const Problem& problem, const Fp8Operands& operands,
                               const Activation& activation, const Stack& pre,
                               const Stack& row_weights, const Stack& grad_pre,
                               const Stack& scaled) {
  using Element = ElementOf<dtype>;
  using Config = fp8::Config<Element, Element, false>;
  if (operands.weights.groups > 1) throw std::logic_error("a gradient's weights have blocks");
  const int width = operands.weights.features;
  launch_fp8<Config, RowStore<Config, Differentiate<Element>>>(
      problem, operands,
      differentiated<Element>(problem, width, activation, pre, row_weights, grad_pre, scaled),
      SlabMap::plain(), width);
}

template <DType dtype>
void Fp8<dtype>::cast_rows(const Queue& queue, const Stack& tokens, const Stack& rows,
                           const Stack& values, const Stack& scales) {
  const unsigned blocks = divide_up(tokens.rows, fp8::kCastThreads / 32);
  fp8::cast_rows<ElementOf<dtype>>
      <<<blocks, fp8::kCastThreads, 0, static_cast<cudaStream_t>(queue.stream)>>>(
          tokens, rows, values, static_cast<float*>(scales.data));
  check(cudaGetLastError(), "the launch of the rows' cast");
}

template <DType dtype>
void Fp8<dtype>::cast_weight(const Queue& queue, const Stack& weight, const Stack& values,
                             const Stack& scales) {
  using Element = ElementOf<dtype>;
  const bool transposed = weight.column_stride != 1;
  const auto kernel =
      transposed ? fp8::cast_weight<Element, true> : fp8::cast_weight<Element, false>;
  const unsigned blocks = weight.count * divide_up(weight.rows, fp8::kCastTile);
  kernel<<<blocks, fp8::kCastThreads, 0, static_cast<cudaStream_t>(queue.stream)>>>(
      transposed ? weight.transposed() : weight, values, static_cast<float*>(scales.data));
  check(cudaGetLastError(), "the launch of the weight's cast");
}

}  // namespace grouped_gemm::hopper
