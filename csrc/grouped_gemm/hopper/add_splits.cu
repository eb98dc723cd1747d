#include "grouped_gemm/hopper/add_splits.hpp"
#include "routing/portable.cuh"

namespace grouped_gemm::hopper {
namespace {

template <class Element>
__global__ void __launch_bounds__(routing::kThreads)
    add_split_sums(const Stack parts, int splits, const Stack bias, const Stack out) {
  const int vectors = out.columns / 4, apart = static_cast<int>(parts.columns) / 4 / splits;
  const int index = routing::first_item(), row = index / vectors, vector = index - row * vectors;
  follow_earlier_kernels();
  if (row >= out.rows) return;
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (bias.data)
      sums[i] = static_cast<const Element*>(bias.data)[(4 * vector + i) * bias.column_stride];
  }
#pragma unroll 4
  for (int split = 0; split < splits; ++split) {
    const float4 part =
        static_cast<const float4*>(parts.data)[(row * splits + split) * apart + vector];
    sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
  }
  alignas(8) const Element results[4] = {sums[0], sums[1], sums[2], sums[3]};
  static_cast<uint2*>(out.data)[index] = reinterpret_cast<const uint2&>(results);
}

}  // namespace

void add_splits(const Queue& queue, const Stack& parts, int splits, const Stack& bias,
                const Stack& out) {
  const auto kernel =
      out.dtype == DType::kBFloat16 ? add_split_sums<routing::BFloat16> : add_split_sums<__half>;
  routing::launch_early(kernel, out.rows * out.columns / 4, queue, parts, splits, bias, out);
}

}  // namespace grouped_gemm::hopper
