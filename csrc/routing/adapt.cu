// A low-rank adapter's part of a product, slot by slot. It reads only the chosen experts' factors,
// in any strides. That pays while few slots share an expert.
#include "routing/portable.cuh"
#include "routing/routing.hpp"

namespace grouped_gemm::routing {
namespace {

constexpr int kTeam = 16, kRanksAtOnce = 16, kSums = 4, kDepthAtOnce = 8, kFeatures = 2;

__device__ int expert_of(const Adapter& on, int slot) {
  return key_of(GroupSizes{on.ids.data, on.ids.dtype == DType::kInt64}[slot], on.a.count);
}

__device__ int64_t row_of(const Adapter& on, int slot) { return on.rows ? on.rows[slot] : slot; }

// thin [rank, slots]. A block gives kSums of one slot's ranks.
template <class Element, class Factor>
__global__ void __launch_bounds__(kThreads) project_down(const Adapter on) {
  __shared__ float parts[kSums][kThreads / kTeam];
  const int slots = on.ids.rows * on.ids.columns, rank = on.a.rows;
  const int team = threadIdx.x / kTeam, lane = threadIdx.x % kTeam;
  follow_earlier_kernels();
  for (int i = blockIdx.x; i / slots * kSums < rank; i += gridDim.x) {
    const int slot = i % slots, first = i / slots * kSums;
    const int64_t line = on.has_tokens ? slot / on.ids.columns : row_of(on, slot);
    const int expert = expert_of(on, slot);
    if (expert == on.a.count) continue;
    const Element* x = static_cast<const Element*>(on.x.data) + line * on.x.row_stride;
    const Factor* a = static_cast<const Factor*>(on.a.data) + expert * on.a.stride;
    float sums[kSums] = {};
    for (int from = threadIdx.x; from < on.a.columns; from += kDepthAtOnce * kThreads) {
      Element xs[kDepthAtOnce];
      Factor as[kDepthAtOnce][kSums];
#pragma unroll
      for (int n = 0; n < kDepthAtOnce; ++n) {  // all load at once, so none may be conditional
        const int64_t k = lesser<int64_t>(from + n * kThreads, on.a.columns - 1);
        xs[n] = x[k];
#pragma unroll
        for (int r = 0; r < kSums; ++r) {
          as[n][r] = a[lesser(first + r, rank - 1) * on.a.row_stride + k * on.a.column_stride];
        }
      }
#pragma unroll
      for (int n = 0; n < kDepthAtOnce; ++n) {
#pragma unroll
        for (int r = 0; r < kSums; ++r) {
          const float term = static_cast<float>(xs[n]) * static_cast<float>(as[n][r]);
          sums[r] += from + n * kThreads < on.a.columns ? term : 0;
        }
      }
    }
#pragma unroll
    for (int r = 0; r < kSums; ++r) {
      const float sum = team_sum<kTeam, true>(sums[r]);
      if (lane == 0) parts[r][team] = sum;
    }
    __syncthreads();
    const float sum = team_sum<kTeam, true>(parts[team % kSums][lane]);
    if (lane == 0 && team < kSums && first + team < rank) {
      on.thin[int64_t{first + team} * slots + slot] = on.scale * sum;
    }
    __syncthreads();
  }
}

// A thread gives kFeatures of one slot. Neighbours have other slots, since peft keeps b with its
// experts innermost. The first of b's values load while the kernel above runs.
template <class Element, class Factor>
__global__ void __launch_bounds__(kThreads) project_up(const Adapter on) {
  const int slots = on.ids.rows * on.ids.columns, rank = on.b.columns, features = on.b.rows;
  for (int64_t i = first_item(); i / slots * kFeatures < features; i += item_stride()) {
    const int feature = i / slots * kFeatures, slot = i % slots;
    const int expert = expert_of(on, slot), used = expert < on.b.count ? rank : 0;
    const Factor* b = static_cast<const Factor*>(on.b.data) + expert * on.b.stride;
    Factor held[kRanksAtOnce][kFeatures];
    auto load = [&](int first) {
#pragma unroll
      for (int n = 0; n < kRanksAtOnce * kFeatures; ++n) {
        const int r = n % kRanksAtOnce, f = n / kRanksAtOnce;
        if (first + r >= used) continue;
        held[r][f] = b[lesser(feature + f, features - 1) * on.b.row_stride +
                       (first + r) * on.b.column_stride];
      }
    };
    load(0);
    follow_earlier_kernels();
    float sums[kFeatures] = {};
    for (int first = 0; first < used; load(first += kRanksAtOnce)) {
#pragma unroll
      for (int r = 0; r < kRanksAtOnce; ++r) {
        if (first + r >= used) continue;
        const float projected = on.thin[(first + r) * slots + slot];
#pragma unroll
        for (int f = 0; f < kFeatures; ++f) sums[f] += static_cast<float>(held[r][f]) * projected;
      }
    }
    if (used == 0) continue;
    Element* out = static_cast<Element*>(on.out.data) + row_of(on, slot) * on.out.columns;
#pragma unroll
    for (int f = 0; f < kFeatures; ++f) {
      if (feature + f < features) out[feature + f] = static_cast<Element>(sums[f]);
    }
  }
}

static_assert(kThreads / kTeam == kTeam);

}  // namespace

void adapt(const Queue& queue, const Adapter& on) {
  const int64_t slots = on.ids.rows * on.ids.columns;
  auto run = [&](auto element, auto factor) {
    using Element = decltype(element);
    using Factor = decltype(factor);
    launch_early(project_down<Element, Factor>, slots * divide_up(on.a.rows, kSums) * kThreads,
                 queue, on);
    launch_early(project_up<Element, Factor>, slots * divide_up(on.b.rows, kFeatures), queue, on);
  };
  auto with_element = [&](auto element) {
    on.a.dtype == DType::kFloat32 ? run(element, float{}) : run(element, element);
  };
  on.x.dtype == DType::kBFloat16 ? with_element(BFloat16{}) : with_element(__half{});
}

}  // namespace grouped_gemm::routing
