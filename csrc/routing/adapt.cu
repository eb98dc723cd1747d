// A low-rank adapter's part of a product, slot by slot. It reads only the chosen experts' factors,
// in any strides. That pays while few slots share an expert.
#include "routing/portable.cuh"
#include "routing/routing.hpp"

namespace grouped_gemm::routing {
namespace {

constexpr int kTeam = 16, kRanksAtOnce = 16;

__device__ int expert_of(const Adapter& on, int slot) {
  return key_of(GroupSizes{on.ids.data, on.ids.dtype == DType::kInt64}[slot], on.a.count);
}

__device__ int64_t row_of(const Adapter& on, int slot) { return on.rows ? on.rows[slot] : slot; }

// thin [rank, slots]. A block gives one of its sums.
template <class Element, class Factor>
__global__ void __launch_bounds__(kThreads) project_down(const Adapter on) {
  __shared__ float parts[kThreads / kTeam];
  const int slots = on.ids.rows * on.ids.columns;
  follow_earlier_kernels();
  for (int64_t i = blockIdx.x; i < slots * on.a.rows; i += gridDim.x) {
    const int slot = i % slots, expert = expert_of(on, slot);
    if (expert == on.a.count) continue;
    const int64_t line = on.has_tokens ? slot / on.ids.columns : row_of(on, slot);
    const Element* x = static_cast<const Element*>(on.x.data) + line * on.x.row_stride;
    const Factor* a =
        static_cast<const Factor*>(on.a.data) + expert * on.a.stride + i / slots * on.a.row_stride;
    float sum = 0;
#pragma unroll 8
    for (int k = threadIdx.x; k < on.a.columns; k += kThreads) {
      sum += static_cast<float>(x[k]) * static_cast<float>(a[k * on.a.column_stride]);
    }
    sum = team_sum<kTeam, true>(sum);
    if (threadIdx.x % kTeam == 0) parts[threadIdx.x / kTeam] = sum;
    __syncthreads();
    if (threadIdx.x < kTeam) sum = team_sum<kTeam>(parts[threadIdx.x]);
    if (threadIdx.x == 0) on.thin[i] = on.scale * sum;
    __syncthreads();
  }
}

// A thread gives one feature of one slot. Neighbours have other slots, since peft keeps b with its
// experts innermost. The first of b's values load while the kernel above runs.
template <class Element, class Factor>
__global__ void __launch_bounds__(kThreads) project_up(const Adapter on) {
  const int slots = on.ids.rows * on.ids.columns, rank = on.b.columns;
  for (int64_t i = first_item(); i < slots * on.b.rows; i += item_stride()) {
    const int feature = i / slots, slot = i - int64_t{feature} * slots;
    const int expert = expert_of(on, slot), used = expert < on.b.count ? rank : 0;
    const Factor* b =
        static_cast<const Factor*>(on.b.data) + expert * on.b.stride + feature * on.b.row_stride;
    Factor held[kRanksAtOnce];
    auto load = [&](int first) {
#pragma unroll
      for (int r = 0; r < kRanksAtOnce; ++r) {
        if (first + r < used) held[r] = b[(first + r) * on.b.column_stride];
      }
    };
    load(0);
    follow_earlier_kernels();
    float sum = 0;
    for (int first = 0; first < used; load(first += kRanksAtOnce)) {
#pragma unroll
      for (int r = 0; r < kRanksAtOnce; ++r) {
        if (first + r < used)
          sum += static_cast<float>(held[r]) * on.thin[(first + r) * slots + slot];
      }
    }
    if (used == 0) continue;
    static_cast<Element*>(on.out.data)[row_of(on, slot) * on.out.columns + feature] =
        static_cast<Element>(sum);
  }
}

static_assert(kThreads / kTeam == kTeam);

}  // namespace

void adapt(const Queue& queue, const Adapter& on) {
  const int64_t slots = on.ids.rows * on.ids.columns;
  auto run = [&](auto element, auto factor) {
    using Element = decltype(element);
    using Factor = decltype(factor);
    launch_early(project_down<Element, Factor>, slots * on.a.rows * kThreads, queue, on);
    launch_early(project_up<Element, Factor>, slots * on.b.rows, queue, on);
  };
  auto with_element = [&](auto element) {
    on.a.dtype == DType::kFloat32 ? run(element, float{}) : run(element, element);
  };
  on.x.dtype == DType::kBFloat16 ? with_element(BFloat16{}) : with_element(__half{});
}

}  // namespace grouped_gemm::routing
