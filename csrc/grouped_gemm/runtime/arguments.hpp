// Reads the arguments that several launchers share. grouped_gemm/backends/_arguments.py writes
// them.
#pragma once

#include "cutlass_extensions/epilogue/activation.hpp"
#include "grouped_gemm/quantized/quantized.hpp"
#include "grouped_gemm/runtime/program.hpp"

namespace grouped_gemm {

// Each back end's launchers.cpp names its own.
using Launchers = std::map<std::string, Launcher>;
Launchers blaslt_launchers();
Launchers cutlass_launchers();
Launchers few_slots_launchers();
Launchers grouped_mm_launchers();
Launchers hopper_launchers();
Launchers quantized_launchers();
Launchers routing_launchers();

// For Launcher::takes.
namespace takes {
inline const std::string kActivation = " $function $gate #alpha #limit #up_offset ";
inline const std::string kLayout = " [spans] [#spares_unused] ";
inline const std::string kGather = " [slots #top_k] ";
inline const std::string kWeights = " values scales #features #depth $format #group_shift ";
inline const std::string kDerivative =
    kActivation + "pre [row_weights] [scaled] [grad_weights] [addend] [rows] ";
inline const std::string kQuantized =
    "a out [sizes] [bias] [zeros] [$function $gate #alpha #limit #up_offset] [pre] [row_weights] "
    "[whole_bias] [residual] [#multiplies] [#relu]" +
    kWeights + kGather + kLayout;
inline const std::string kProduct = "a b sizes out [bias] [#trans_a] [#accumulate] ";
}  // namespace takes

inline Problem problem_of(const Step& step) {
  return {step,
          step.tensor("a"),
          step.tensor("b"),
          step.tensor("sizes"),
          step.tensor("bias"),
          step.tensor("out"),
          step.tensor("projected"),
          step.tensor("factor"),
          step.tensor("spans"),
          step.number("spares_unused") != 0,
          step.number("trans_a") != 0,
          step.number("accumulate") != 0,
          step.number("tf32") != 0,
          step.scratch.data,
          step.counters,
          static_cast<int>(step.number("head_start"))};
}

inline UsedRows used_of(const Step& step) {
  return {static_cast<const int*>(step.tensor("used").data)};
}

inline Gather gather_of(const Step& step) {
  if (!step.has("slots")) return {};
  return {step.tensor("slots"), static_cast<int>(step.number("top_k")), step.number("of_b") != 0};
}

inline Activation activation_of(const Step& step) {
  return {from_name<Function>(kFunctionNames, step.text("function")),
          from_name<Gate>(kGateNames, step.text("gate")), static_cast<float>(step.number("alpha")),
          static_cast<float>(step.number("limit")), static_cast<float>(step.number("up_offset"))};
}

inline QuantizedWeights weights_of(const Step& step) {
  const Stack values = step.tensor("values"), scales = step.tensor("scales");
  auto integer = [&](std::string_view name) { return static_cast<int>(step.number(name)); };
  const auto format = from_name<Format>(kFormatNames, step.text("format"));
  const Layout layout = layout_of(format);
  const int scale_bytes = scales.columns * size_of(scales.dtype);
  return {static_cast<const char*>(values.data),
          static_cast<const char*>(scales.data),
          static_cast<const int8_t*>(step.tensor("zeros").data),
          static_cast<int>(values.count),
          integer("features"),
          integer("depth"),
          static_cast<int>(values.rows),
          static_cast<int>(values.columns * size_of(values.dtype) / kPieceBytes),
          (scale_bytes - layout.head_bytes) / layout.group_bytes,
          scale_bytes,
          format,
          integer("group_shift")};
}

inline QuantizedProduct quantized_of(const Step& step) {
  return {weights_of(step),
          step.has("function") ? std::optional(activation_of(step)) : std::nullopt,
          step.tensor("pre"),
          step.tensor("row_weights"),
          step.number("may_split") != 0,
          {step.tensor("whole_bias").data, step.tensor("residual").data,
           step.number("multiplies") != 0, step.number("relu") != 0}};
}

// Calls f with that one of a template's two 16-bit instances.
template <template <DType> class Kernels, class F>
void with_type(DType dtype, F f) {
  if (dtype == DType::kBFloat16) return f(Kernels<DType::kBFloat16>{});
  if (dtype == DType::kFloat16) return f(Kernels<DType::kFloat16>{});
  throw std::logic_error("the kernel takes bf16 or fp16, and the plan gave it another type");
}

}  // namespace grouped_gemm
