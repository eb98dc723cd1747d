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
  if (Config::kSpans != (operands.row_scales.columns > 1)) {
    throw std::logic_error("this FP8 product takes one scale for each row");
  }
  const QuantizedWeights& weights = operands.weights;
  const Stack values{const_cast<char*>(weights.values), DType::kInt32, weights.matrices,
                     weights.strips, int64_t{weights.pieces} * kPieceBytes / 4};
  const typename Features::Params params{
      runs_map(values, kSlab / kStrip, Features::kRuns),
      strips_map(weights, weights.scales, DType::kFloat32, weights.groups * kStrip, kStrip),
      slabs,
      weights.group_shift,
      static_cast<const float*>(operands.row_scales.data),
      static_cast<int>(operands.row_scales.row_stride)};
  launch_with<Config, Features, fp8::ScalingMainloop, Store>(problem, operands.gather, params,
                                                             store, slabs, features);
}

// Calls f with the configuration that suits the rows' scales.
template <class Element, class Output, class F>
void with_fp8_config(const Fp8Operands& operands, F f) {
  if (operands.row_scales.columns == 1) return f(fp8::Config<Element, Output>{});
  f(fp8::Config<Element, Output, Operand::kNone, true>{});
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
  const Activated a(activation, operands.weights.features, pre, problem.out, row_weights);
  auto run = [&](auto config) {
    using Config = decltype(config);
    launch_fp8<Config, RowStore<Config, Activate<Element>>>(problem, operands, a.params,
                                                            a.params.slabs, a.features);
  };
  if (operands.gather.slots.data) return run(fp8::Config<Element, Element, Operand::kColumns>{});
  with_fp8_config<Element, Element>(operands, run);
}

template <DType dtype>
void Fp8<dtype>::differentiate(const Problem& problem, const Fp8Operands& operands,
                               const Activation& activation, const Stack& pre,
                               const Stack& row_weights, const Stack& grad_pre,
                               const Stack& scaled) {
  using Element = ElementOf<dtype>;
  const int width = operands.weights.features;
  auto run = [&](auto config) {
    using Config = decltype(config);
    launch_fp8<Config, RowStore<Config, Differentiate<Element>>>(
        problem, operands,
        differentiated<Element>(problem, width, activation, pre, row_weights, grad_pre, scaled),
        SlabMap::plain(), width);
  };
  if (operands.gather.slots.data) return run(fp8::Config<Element, Element, Operand::kColumns>{});
  run(fp8::Config<Element, Element>{});
}

template <class Element, class Lines>
void launch_cast(const Queue& queue, Lines lines) {
  fp8::Teams<Lines> teams(lines);
  void* arguments[] = {&lines, &teams};
  launch_overlapping(reinterpret_cast<const void*>(fp8::cast_lines<Element, Lines>),
                     lines.matrices() * teams.blocks_each, teams.threads, 0, arguments, queue);
}

template <DType dtype>
void Fp8<dtype>::cast_rows(const Queue& queue, const Stack& tokens, const Stack& rows,
                           const Stack& values, const Stack& scales, bool gathers, bool keeps_order,
                           UsedRows used) {
  using Element = ElementOf<dtype>;
  float* to = static_cast<float*>(scales.data);
  if (keeps_order) {
    return launch_cast<Element>(queue, fp8::Rows<true>{tokens, rows, values, to, gathers, used});
  }
  launch_cast<Element>(queue, fp8::Rows<false>{tokens, rows, values, to, gathers, used});
}

template <DType dtype>
void Fp8<dtype>::cast_weight(const Queue& queue, const Stack& weight, const Stack& values,
                             const Stack& scales) {
  using Element = ElementOf<dtype>;
  float* to = static_cast<float*>(scales.data);
  if (weight.column_stride == 1) {
    return launch_cast<Element>(queue, fp8::Weight<false>{weight, values, to});
  }
  launch_cast<Element>(queue, fp8::Weight<true>{weight.transposed(), values, to});
}

}  // namespace grouped_gemm::hopper
