#include "cutlass_extensions/few_slots/kernel.cuh"
#include "grouped_gemm/runtime/arguments.hpp"
#include "grouped_gemm/runtime/element.hpp"

namespace grouped_gemm::few_slots {
namespace {

Weights any_weights(const Step& step) {
  if (step.has("format")) return {weights_of(step), 0, 0};
  const Stack b = step.tensor("b");
  QuantizedWeights shape{static_cast<const char*>(b.data)};
  shape.matrices = b.count, shape.features = b.rows, shape.depth = b.columns;
  return {shape, b.stride * size_of(b.dtype), b.row_stride * size_of(b.dtype)};
}

template <class Element, bool kUp>
const void* kernel_for(Format format) {
  auto address = [](auto f) {
    return reinterpret_cast<const void*>(few_slots_product<Element, f(), kUp>);
  };
  if (format == Format::kPlain) return address(std::integral_constant<Format, Format::kPlain>{});
  return with_format(format, address);
}

template <bool kUp>
void product(const Step& step) {
  Params params{any_weights(step),
                step.tensor("ids"),
                step.tensor("weights"),
                step.tensor("a"),
                step.tensor("bias"),
                step.tensor("out"),
                kUp ? activation_of(step) : Activation{}};
  const Format format = params.weights.packed.format;
  params.blocks_each = divide_up(params.weights.packed.features, kUp ? 2 * kStrip : kStrip);
  const unsigned blocks = params.out.rows * params.blocks_each;
  // The fewest warps with which the blocks fill the GPU.
  unsigned warps = step.number("least_warps");
  while (warps < kMostWarps && blocks * warps < step.number("warps_per_sm") * step.sms) warps *= 2;
  const void* kernel = params.a.dtype == DType::kBFloat16
                           ? kernel_for<cutlass::bfloat16_t, kUp>(format)
                           : kernel_for<cutlass::half_t, kUp>(format);
  void* arguments[] = {&params};
  launch_overlapping(kernel, blocks, 32 * warps, 0, arguments, step);
}

}  // namespace
}  // namespace grouped_gemm::few_slots

grouped_gemm::Launchers grouped_gemm::few_slots_launchers() {
  return {{"few_slots.up", Launcher{&few_slots::product<true>}},
          {"few_slots.down", Launcher{&few_slots::product<false>}}};
}
