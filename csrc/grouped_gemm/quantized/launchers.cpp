#include "grouped_gemm/runtime/arguments.hpp"

grouped_gemm::Launchers grouped_gemm::quantized_launchers() {
  auto product = [](const Step& step) {
    const Problem problem = problem_of(step);
    with_type<sm80::Quantized>(
        problem.a.dtype, [&](auto on) { on.gmm(problem, gather_of(step), quantized_of(step)); });
  };
  auto dequantize = [](const Step& step) {
    const Stack out = step.tensor("out");
    with_type<sm80::Quantized>(out.dtype, [&](auto on) {
      on.dequantize(step, weights_of(step), step.number("start"), out);
    });
  };
  return {{"cutlass.quantized", {product, takes::kQuantized + "[#may_split]"}},
          {"dequantize", {dequantize, takes::kWeights + "[zeros] #start out"}}};
}
