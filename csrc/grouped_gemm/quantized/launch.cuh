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

template <class Element, int Bits>
auto kernel_for(const WarpPlan& plan) {
  return plan.max_width() <= WarpPlan::kNarrowTile
             ? quantized_grouped_gemm<Element, Bits, WarpPlan::kNarrowTile>
             : quantized_grouped_gemm<Element, Bits, WarpPlan::kWidestTile>;
}

template <DType dtype>
void Quantized<dtype>::gmm(const Problem& problem, const Gather& gather,
                           const QuantizedProduct& product) {
  using Element = ElementOf<dtype>;
  const QuantizedWeights& weights = product.weights;
  const int rows = problem.out.rows;
  const Extents extents{weights.matrices, rows, weights.features, weights.depth, false};
  Occupancy gpu{problem.sms, 0};
  check(cudaDeviceGetAttribute(&gpu.shared_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor,
                               problem.device),
        "the shared-memory query");
  const WarpPlan plan = plan_warps(extents, weights.bits, gpu);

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
       problem.out.dtype == DType::kFloat32}};
  const auto function =
      weights.bits == 4 ? kernel_for<Element, 4>(plan) : kernel_for<Element, 8>(plan);
  const PersistentKernel kernel{reinterpret_cast<const void*>(function), 1, 32 * WarpPlan::kWarps,
                                static_cast<unsigned>(plan.shared_bytes(weights.bits)), kMostWaves};
  launch_persistent(kernel, &params, params.tiling.most_tiles(), problem);
}

inline constexpr int kUnpackThreads = 256;

// A warp to each piece.
template <class Element, int Bits>
__global__ void __launch_bounds__(kUnpackThreads)
    dequantize_pieces(const QuantizedWeights weights, int first, const Stack out) {
  using Unpack = Unpacker<Element, Bits>;
  const int lane = threadIdx.x % 32, pieces = out.columns / piece_depth(Bits);
  const int64_t index = (int64_t{blockIdx.x} * kUnpackThreads + threadIdx.x) / 32;
  const int64_t strip = index / pieces;
  if (strip >= int64_t{weights.matrices} * weights.strips) return;
  const int piece = first + index % pieces;
  const uint4 words = reinterpret_cast<const uint4*>(
      weights.values + (strip * weights.pieces + piece) * kPieceBytes)[lane];
  Element* to = static_cast<Element*>(out.data) + (strip * kStrip + lane / 4) * out.columns +
                (piece - first) * piece_depth(Bits) + lane % 4 * 2;
  Unpack unpacker;
#pragma unroll
  for (int k = 0; k < piece_depth(Bits); k += Unpack::kSliceDepth) {
    if (k % kRun == 0) {
      const int64_t group =
          (strip * weights.groups + weights.group(piece * piece_depth(Bits) + k)) * kStrip;
      unpacker.set_group(weights.scales + group, weights.zeros + group, weights.zeros);
    }
    uint32_t a[4];
    unpacker.slice(words, k / Unpack::kSliceDepth, a);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      *reinterpret_cast<uint32_t*>(to + i % 2 * 8 * out.columns + k + i / 2 * 8) = a[i];
    }
  }
}

template <DType dtype>
void Quantized<dtype>::dequantize(const Queue& queue, const QuantizedWeights& weights, int start,
                                  const Stack& out) {
  using Element = ElementOf<dtype>;
  const int64_t warps = out.count * weights.strips * (out.columns / piece_depth(weights.bits));
  const unsigned blocks = (32 * warps + kUnpackThreads - 1) / kUnpackThreads;
  const auto kernel =
      weights.bits == 4 ? dequantize_pieces<Element, 4> : dequantize_pieces<Element, 8>;
  kernel<<<blocks, kUnpackThreads, 0, static_cast<cudaStream_t>(queue.stream)>>>(
      weights, start / piece_depth(weights.bits), out);
  check(cudaGetLastError(), "the unpacking kernel's launch");
}

}  // namespace grouped_gemm::sm80
