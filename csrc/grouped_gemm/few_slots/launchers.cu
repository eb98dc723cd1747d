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

struct Kernel {
  const void* function;
  int chunk_depth;
};

template <class Element, bool kUp>
Kernel kernel_for(Format format) {
  auto describe = [](auto f) {
    return Kernel{reinterpret_cast<const void*>(few_slots_product<Element, f(), kUp>),
                  Chunk<Element, f()>::kDepth};
  };
  if (format == Format::kPlain) return describe(std::integral_constant<Format, Format::kPlain>{});
  return with_format(format, describe);
}

template <bool kUp>
void product(const Step& step) {
  Params params{any_weights(step),
                step.tensor("ids"),
                step.tensor("weights"),
                step.tensor("a"),
                step.tensor("bias"),
                step.tensor("out"),
                kUp ? activation_of(step) : Activation{},
                step.tensor("addend")};
  params.casts = step.number("casts");
  const Format format = params.weights.packed.format;
  params.blocks_each = divide_up(params.weights.packed.features, kUp ? 2 * kStrip : kStrip);
  const unsigned blocks = params.out.rows * params.blocks_each;
  const Kernel kernel = params.a.dtype == DType::kBFloat16
                            ? kernel_for<cutlass::bfloat16_t, kUp>(format)
                            : kernel_for<cutlass::half_t, kUp>(format);
  // As many warps as let all blocks run at once, and no more than that many rounds of chunks need.
  constexpr int kStrips = kUp ? 2 : 1;
  const int least = format == Format::kPlain ? 16 : 8;  // so that a block reads long runs of a row
  const int room = kMostWarps / divide_up(blocks, step.sms);
  const int most = std::clamp<int>(room, least, kMostWarps) / kStrips;
  const int chunks =
      divide_up(params.weights.packed.depth, kernel.chunk_depth) * (kUp ? 1 : params.ids.columns);
  const int warps = kStrips * divide_up(chunks, divide_up(chunks, most));
  void* arguments[] = {&params};
  launch_overlapping(kernel.function, blocks, 32 * warps,
                     format == Format::kPlain ? 0 : warps * sizeof(Exchange), arguments, step);
}

}  // namespace
}  // namespace grouped_gemm::few_slots

grouped_gemm::Launchers grouped_gemm::few_slots_launchers() {
  const std::string both =
      "a ids weights out [bias] [addend] [#casts] [b] [zeros] "
      "[values scales #features #depth $format #group_shift]";
  return {{"few_slots.up", Launcher{&few_slots::product<true>, both + takes::kActivation}},
          {"few_slots.down", Launcher{&few_slots::product<false>, both}}};
}
