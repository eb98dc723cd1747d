// Launches the Hopper kernel on the FP8 MMAs, and the casts before it.
#pragma once

#include "cutlass_extensions/fp8/cast.cuh"
#include "cutlass_extensions/fp8/mainloop.cuh"
#include "grouped_gemm/hopper/quantized_launch.cuh"

namespace grouped_gemm::hopper {

// These compile in files of their own.
extern template struct Fp8Products<DType::kBFloat16, true>;
extern template struct Fp8Products<DType::kFloat16, true>;

// As `packed`, for FP8 weights.
template <class Config>
auto in_place(const Problem& problem, const Gather& gather, const QuantizedWeights& weights,
              const SlabMap& slabs, int features) {
  using Features = fp8::Features<Config>;
  const Stack values{const_cast<char*>(weights.values), DType::kInt32, weights.matrices,
                     weights.strips, int64_t{weights.pieces} * kPieceBytes / 4};
  const typename Features::Params params{
      runs_map(values, kSlab / kStrip, Features::kRuns),
      strips_map(weights, weights.scales, DType::kFloat32, weights.groups * kStrip, kStrip), slabs,
      weights.group_shift};
  auto bytes = [](int) { return sizeof(typename Features::Stage); };
  return std::pair(tiling_of<Config>(problem, gather, features, fp8::kBlock, bytes), params);
}

template <class Config, class Store>
void launch_fp8(const Problem& problem, const Fp8Operands& operands,
                const typename Store::Params& store, const SlabMap& slabs, int features) {
  constexpr bool kUnpacks = Config::kFormat != Format::kFp8;
  using Features = fp8::WithRowScales<
      std::conditional_t<kUnpacks, PackedFeatures<Config>, fp8::Features<Config>>>;
  const auto& [weights, scales, gather] = operands;
  if (Config::kSpans != (scales.columns > 1) || weights.format != Config::kFormat) {
    throw std::logic_error("this FP8 product takes other weights, or one scale for each row");
  }
  auto run = [&](const auto& tiling_and_params) {
    const Stack& rows = operands.row_scales;
    const typename Features::Params params{tiling_and_params.second,
                                           static_cast<const float*>(rows.data),
                                           static_cast<int>(rows.row_stride)};
    launch_with<Config, Features, fp8::ScalingMainloop, Store>(
        problem, operands.gather, tiling_and_params.first, params, store, slabs);
  };
  if constexpr (kUnpacks) {
    run(packed<Config>(problem, gather, weights, slabs, features));
  } else {
    run(in_place<Config>(problem, gather, weights, slabs, features));
  }
}

// Calls f with the configuration that suits the weights' format and the rows' scales.
template <class Element, class Output, bool FourBits, Operand gathered = Operand::kNone, class F>
void with_fp8_config(const Fp8Operands& operands, F f) {
  if constexpr (FourBits) {
    const Format format = operands.weights.format;
    if (format == Format::kInt4) return f(fp8::Config<Element, Output, Format::kInt4, gathered>{});
    if (format == Format::kMxfp4)
      return f(fp8::Config<Element, Output, Format::kMxfp4, gathered>{});
    f(fp8::Config<Element, Output, Format::kNvfp4, gathered>{});
  } else {
    if constexpr (gathered == Operand::kNone) {
      if (operands.row_scales.columns > 1) {
        return f(fp8::Config<Element, Output, Format::kFp8, gathered, true>{});
      }
    }
    f(fp8::Config<Element, Output, Format::kFp8, gathered>{});
  }
}

template <DType dtype, bool FourBits>
void Fp8Products<dtype, FourBits>::gmm(const Problem& problem, const Fp8Operands& operands) {
  using Element = ElementOf<dtype>;
  auto run = [&](auto config) {
    using Store = StagedStore<decltype(config)>;
    launch_fp8<decltype(config), Store>(problem, operands,
                                        {ragged_map(problem.out, Store::kBoxRows), false},
                                        SlabMap::plain(), problem.out.columns);
  };
  if (problem.out.dtype == DType::kFloat32)
    return with_fp8_config<Element, float, FourBits>(operands, run);
  with_fp8_config<Element, Element, FourBits>(operands, run);
}

template <DType dtype, bool FourBits>
void Fp8Products<dtype, FourBits>::activate(const Problem& problem, const Fp8Operands& operands,
                                            const Activation& activation, const Stack& pre,
                                            const Stack& row_weights) {
  using Element = ElementOf<dtype>;
  const Activated a(activation, operands.weights.features, pre, problem.out, row_weights);
  auto run = [&](auto config) {
    using Config = decltype(config);
    launch_fp8<Config, RowStore<Config, Activate<Element>>>(problem, operands, a.params,
                                                            a.params.slabs, a.features);
  };
  if (operands.gather.slots.data)
    return with_fp8_config<Element, Element, FourBits, Operand::kColumns>(operands, run);
  with_fp8_config<Element, Element, FourBits>(operands, run);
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
  if (operands.gather.slots.data)
    return run(fp8::Config<Element, Element, Format::kFp8, Operand::kColumns>{});
  run(fp8::Config<Element, Element, Format::kFp8>{});
}

template <class Element, class Lines>
void launch_cast(const Queue& queue, Lines lines, bool is_early = false) {
  fp8::Teams<Lines> teams(lines);
  void* arguments[] = {&lines, &teams, &is_early};
  launch_overlapping(reinterpret_cast<const void*>(fp8::cast_lines<Element, Lines>),
                     lines.matrices() * teams.blocks_each, teams.threads, 0, arguments, queue);
}

template <DType dtype>
void Fp8<dtype>::cast_rows(const Queue& queue, const Stack& tokens, const Stack& rows,
                           const Stack& values, const Stack& scales, bool gathers, bool keeps_order,
                           UsedRows used, bool is_early) {
  using Element = ElementOf<dtype>;
  float* to = static_cast<float*>(scales.data);
  if (keeps_order) {
    return launch_cast<Element>(queue, fp8::Rows<true>{tokens, rows, values, to, gathers, used},
                                is_early);
  }
  launch_cast<Element>(queue, fp8::Rows<false>{tokens, rows, values, to, gathers, used}, is_early);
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
