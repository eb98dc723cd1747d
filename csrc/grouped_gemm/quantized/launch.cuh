// Plans and launches the warp-level kernel for quantised weights, and the one that only unpacks.
#pragma once

#include "cutlass_extensions/quantized/warp_kernel.cuh"
#include "grouped_gemm/quantized/quantized.hpp"
#include "grouped_gemm/runtime/element.hpp"
#include "grouped_gemm/runtime/persistent.hpp"
#include "grouped_gemm/runtime/platform.hpp"

namespace grouped_gemm::sm80 {

// The GPU deals the blocks out as SMs fall free. Past this many for each place, a block takes
// several tiles, and so scans the sizes only once for them.
inline constexpr int kMostWaves = 16;

template <class Element, Format format>
auto kernel_for(const WarpPlan& plan) {
  return plan.narrow ? quantized_grouped_gemm<Element, format, true>
                     : quantized_grouped_gemm<Element, format, false>;
}

template <DType dtype>
void Quantized<dtype>::gmm(const Problem& problem, const Gather& gather,
                           const QuantizedProduct& product) {
  using Element = ElementOf<dtype>;
  const QuantizedWeights& weights = product.weights;
  const int rows = problem.out.rows;
  const Extents extents = problem.extents(rows, weights.features, weights.depth);
  Occupancy gpu{problem.sms, 0};
  check(cudaDeviceGetAttribute(&gpu.shared_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor,
                               problem.device),
        "the shared-memory query");
  const WarpPlan plan = plan_warps(extents, layout_of(weights.format), gpu, product.may_split);

  const WarpParams<Element> params{
      weights,
      {static_cast<const char*>(problem.a.data), problem.a.row_stride * size_of(dtype),
       static_cast<const int*>(gather.slots.data), gather.top_k},
      {extents, plan},
      problem.group_sizes(rows),
      {static_cast<const Element*>(problem.bias.data), problem.bias.row_stride,
       problem.bias.column_stride, product.activation.has_value(),
       product.activation.value_or(Activation{}), static_cast<Element*>(product.pre.data),
       static_cast<const float*>(product.row_weights.data), problem.out.data,
       problem.out.dtype == DType::kFloat32, product.ending}};
  const auto function =
      with_format(weights.format, [&](auto format) { return kernel_for<Element, format()>(plan); });
  const PersistentKernel kernel{reinterpret_cast<const void*>(function),
                                1,
                                32 * WarpPlan::kWarps,
                                static_cast<unsigned>(plan.shared_bytes(layout_of(weights.format))),
                                kMostWaves,
                                true};
  launch_persistent(kernel, &params, params.tiling.most_tiles(), problem);
}

inline constexpr int kUnpackThreads = 256;

// A warp to each piece.
template <class Element, Format format>
__global__ void __launch_bounds__(kUnpackThreads)
    dequantize_pieces(const QuantizedWeights weights, int first, const Stack out) {
  using Unpack = Unpacker<Element, format>;
  const int lane = threadIdx.x % 32, pieces = out.columns / Unpack::kPieceDepth;
  const int64_t index = (int64_t{blockIdx.x} * kUnpackThreads + threadIdx.x) / 32;
  const int64_t strip = index / pieces;
  if (strip >= int64_t{weights.matrices} * weights.strips) return;
  const int piece = first + index % pieces;
  const uint4 words =
      Unpack::part_of(weights.values + (strip * weights.pieces + piece) * kPieceBytes);
  Element* to = static_cast<Element*>(out.data) + (strip * kStrip + lane / 4) * out.columns +
                (piece - first) * Unpack::kPieceDepth + lane % 4 * 2;
  const float factors[] = {Unpack::factor(weights, strip, 0), Unpack::factor(weights, strip, 1)};
  Unpack unpacker;
#pragma unroll
  for (int k = 0; k < Unpack::kPieceDepth; k += kSliceDepth) {
    if (k % Unpack::kSmallestGroup == 0) {
      const int group = weights.group(piece * Unpack::kPieceDepth + k);
      unpacker.set_group(Unpack::group_scales(weights, strip, group),
                         weights.zeros + (strip * weights.groups + group) * kStrip, weights.zeros);
    }
    uint32_t a[4];
    unpacker.slice(words, k / kSliceDepth, a);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (Unpack::kHeadBytes > 0) {
        Element pair[2];
        memcpy(pair, &a[i], sizeof(pair));
        for (Element& value : pair) value = Element(static_cast<float>(value) * factors[i % 2]);
        memcpy(&a[i], pair, sizeof(pair));
      }
      *reinterpret_cast<uint32_t*>(to + i % 2 * 8 * out.columns + k + i / 2 * 8) = a[i];
    }
  }
}

template <DType dtype>
void Quantized<dtype>::dequantize(const Queue& queue, const QuantizedWeights& weights, int start,
                                  const Stack& out) {
  using Element = ElementOf<dtype>;
  const int64_t warps =
      out.count * weights.strips * (out.columns / layout_of(weights.format).piece_depth());
  const unsigned blocks = (32 * warps + kUnpackThreads - 1) / kUnpackThreads;
  const auto kernel =
      with_format(weights.format, [](auto format) { return dequantize_pieces<Element, format()>; });
  kernel<<<blocks, kUnpackThreads, 0, static_cast<cudaStream_t>(queue.stream)>>>(
      weights, start / layout_of(weights.format).piece_depth(), out);
  check(cudaGetLastError(), "the unpacking kernel's launch");
}

}  // namespace grouped_gemm::sm80
