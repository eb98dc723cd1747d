// moe's forward pass for a few slots, in two launches with no sort and no combine. Each slot reads
// its expert's weights by itself, so it pays only while few slots share an expert.
//
// A block of the up product gives two strips for one slot. One of the down product gives one strip
// for one token, summed over its slots. Its warps take the chunks of the depth in turn.
#pragma once

#include "cutlass_extensions/epilogue/activation.hpp"
#include "cutlass_extensions/few_slots/stream.cuh"
#include "routing/portable.cuh"

namespace grouped_gemm::few_slots {

inline constexpr int kMostWarps = 32;  // of a block, and of an SM
static_assert(GG_FEW_SLOTS_TOP_K <= 32, "a lane holds each of a token's slots");

struct Params {
  Weights weights;
  Stack ids, routing_weights;  // contiguous [T, k]
  Stack a, bias, out;          // up: tokens to a row for each slot. down: the reverse
  Activation activation;
  Stack addend;     // to each slot's product, before all else; contiguous or null
  int blocks_each;  // for a row of `out`
  bool casts;       // the rows of `a` to FP8
};

// Gives `peaks` the largest magnitude of each of that many rows, from `first` on.
__device__ inline void find_peaks(const Stack& a, int64_t first, int rows, uint32_t* peaks) {
  if (threadIdx.x < rows) peaks[threadIdx.x] = 0;
  __syncthreads();
  constexpr int kLoads = 4, kColumns = kLoads * 32 * 8;  // of a warp at a time
  const int parts = divide_up(a.columns, kColumns);
  for (int i = threadIdx.x / 32; i < rows * parts; i += blockDim.x / 32) {
    const int row = i / parts, from = (i - row * parts) * kColumns + 8 * lane();
    const uint16_t* line = static_cast<const uint16_t*>(a.data) + (first + row) * a.row_stride;
    fp8::Peak peak;
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      const int column = from + j * 32 * 8;
      const uint4 v =
          column < a.columns ? __ldcg(reinterpret_cast<const uint4*>(line + column)) : uint4{};
      peak.add(v.x), peak.add(v.y), peak.add(v.z), peak.add(v.w);
    }
    const uint32_t most = __reduce_max_sync(~0u, peak.magnitude());
    if (lane() == 0) atomicMax(&peaks[row], most);
  }
  __syncthreads();
}

template <class Element>
__device__ float bias_of(const Params& params, int expert, int feature) {
  if (!params.bias.data || feature >= params.weights.packed.features) return 0;
  return static_cast<float>(*static_cast<const Element*>(params.bias.at(0, expert, feature)));
}

template <class Element, Format format, bool kUp>
__global__ void __launch_bounds__(32 * kMostWarps)
    few_slots_product(const __grid_constant__ Params params) {
  using C = Chunk<Element, format>;
  constexpr int kStrips = kUp ? 2 : 1;
  extern __shared__ Exchange exchanges[];  // one for each warp, if the weights are packed
  __shared__ float partial[kMostWarps][kStrip];
  const QuantizedWeights& shape = params.weights.packed;
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, top_k = params.ids.columns;
  const int row = blockIdx.x / params.blocks_each, block = blockIdx.x - row * params.blocks_each;

  // The down product follows the up product, which has waited for the ids and the weights. An
  // addend comes from the kernel just before, which has waited for all else.
  const bool waits_late = params.addend.data;
  if (kUp && !waits_late) follow_earlier_kernels();
  const int first_slot = kUp ? row : row * top_k, slots = kUp ? 1 : top_k;
  const GroupSizes ids{params.ids.data, params.ids.dtype == DType::kInt64};
  const int own_expert =
      routing::key_of(lane() < slots ? ids[first_slot + lane()] : -1, shape.matrices);
  const float own_weight =
      lane() < slots ? routing::read_weight<float>(params.routing_weights, first_slot + lane()) : 0;

  // A gate's strip comes first, and then its up's.
  auto strip_of = [&](int which) {
    if (!kUp || !params.activation.paired()) return kStrips * block + which;
    return block + (which != (params.activation.gate == Gate::kUpFirst)) * params.blocks_each;
  };
  const int strip = strip_of(warp % kStrips), chunks = divide_up(shape.depth, C::kDepth);

  // Many warps with one chunk each in flight measured faster than half as many with two.
  C chunk;
  int slot = 0, index = warp / kStrips, expert;  // which is `matrices` if there is nothing to do
  auto load_weights = [&] {
    while (index >= chunks) index -= chunks, ++slot;
    expert = __shfl_sync(~0u, own_expert, slot);
    if (slot >= slots) expert = shape.matrices;
    if (expert < shape.matrices)
      chunk.load_weights(params.weights, expert, strip, index * C::kDepth);
  };
  load_weights();
  if (!kUp && !waits_late) follow_earlier_kernels();
  const int first_line = kUp ? row / top_k : first_slot;
  constexpr bool kMayCast = format != Format::kPlain && format != Format::kInt8;
  __shared__ uint32_t peaks[GG_FEW_SLOTS_TOP_K];
  if (kMayCast && params.casts) find_peaks(params.a, first_line, slots, peaks);

  float totals[2] = {};
  for (; slot < slots; index += warps / kStrips, load_weights()) {
    if (expert == shape.matrices) continue;
    const int64_t line = first_line + slot;
    chunk.load_vector(static_cast<const Element*>(params.a.data) + line * params.a.row_stride,
                      index * C::kDepth, shape.depth);
    float low = C::factor(params.weights, expert, strip, 0),
          high = C::factor(params.weights, expert, strip, 1);
    if constexpr (kMayCast) {
      if (params.casts) {
        const fp8::LineScale scale = fp8::scale_of<Element>(peaks[slot]);
        chunk.cast_vector(scale);
        low *= __uint_as_float(scale.scale), high *= __uint_as_float(scale.scale);
      }
    }
    float sums[4] = {};
    chunk.multiply(params.weights, exchanges[warp], sums);
    totals[0] += low * sums[0], totals[1] += high * sums[2];
  }
  if (lane() % 4 == 0)
    partial[warp][lane() / 4] = totals[0], partial[warp][lane() / 4 + 8] = totals[1];
  __syncthreads();
  if (warp > 0) return;
  if (waits_late) follow_earlier_kernels();

  const int which = kUp ? lane() / kStrip : 0, feature = strip_of(which) * kStrip + lane() % kStrip;
  const unsigned kept = __ballot_sync(~0u, own_expert < shape.matrices);
  float sum = 0;
  for (int other = which; other < warps; other += kStrips) sum += partial[other][lane() % kStrip];
  Element* out = static_cast<Element*>(params.out.at(0, row, 0));
  for (slot = 0; slot < (params.bias.data ? slots : 0); ++slot) {
    expert = __shfl_sync(~0u, own_expert, slot);
    const float weight = kUp ? 1 : __shfl_sync(~0u, own_weight, slot);
    if (expert < shape.matrices) sum += weight * bias_of<Element>(params, expert, feature);
  }
  if (params.addend.data && feature < shape.features) {
    const Element* own = static_cast<const Element*>(params.addend.data) + feature;
#pragma unroll 8
    for (slot = 0; slot < slots; ++slot) {
      const float value = own[int64_t{first_slot + slot} * shape.features];
      sum += kept >> slot & 1 ? value : 0;
    }
  }
  if (!kUp) {
    if (lane() < kStrip && feature < shape.features) out[feature] = Element(sum);
    return;
  }
  // The lane with the gate writes the result, and this far from it is the lane with its up.
  const Activation& activation = params.activation;
  const int apart = activation.paired() ? kStrip : activation.gate == Gate::kInterleaved;
  const int column = activation.paired() ? block * kStrip + lane() : feature >> apart;
  float x[1] = {sum}, up[1] = {__shfl_xor_sync(~0u, sum, apart)}, y[1], unused[2][1];
  activation.apply(x, up, y, unused[0], unused[1]);
  y[0] *= __shfl_sync(~0u, own_weight, 0);
  if (feature < shape.features && !(lane() & apart)) out[column] = Element(y[0]);
}

}  // namespace grouped_gemm::few_slots
