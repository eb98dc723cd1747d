// All three kernels go token by token, so that a token's row crosses the memory bus only once.
#include <type_traits>

#include "routing/portable.cuh"
#include "routing/routing.hpp"

namespace grouped_gemm::routing {
namespace {

template <class Element, int Count>
struct Operands {
  static constexpr int kCount = Count;
  using Sum = std::conditional_t<std::is_same_v<Element, double>, double, float>;
  struct alignas(sizeof(Element) * Count) Vector {
    Element values[Count];
    __device__ Sum operator[](int i) const { return static_cast<Sum>(values[i]); }
    __device__ void set(int i, Sum value) { values[i] = static_cast<Element>(value); }
  };

  Stack tokens, sorted;
  const int* rows;
  Sum* weights;
  int top_k;
  bool by_row, spares_unused;
  Sum scale;

  GG_HOST_DEVICE int vectors() const { return tokens.columns / Count; }
  __device__ Sum weight(int64_t slot) const { return weights ? weights[slot] : 1; }

  __device__ void require(int row) const {
    if (row >= sorted.rows) trap();
  }

  __device__ Vector& in_token(int64_t token, int vector) const {
    return static_cast<Vector*>(tokens.data)[token * (tokens.row_stride / Count) + vector];
  }

  __device__ Vector& in_sorted(int row, int vector) const {
    return static_cast<Vector*>(sorted.data)[row * (sorted.row_stride / Count) + vector];
  }
};

template <class On>
__global__ void __launch_bounds__(kThreads) gather_rows(const On on) {
  follow_earlier_kernels();
  for (int64_t i = first_item(); i < on.tokens.rows * on.vectors(); i += item_stride()) {
    const int64_t token = i / on.vectors();
    const int vector = i - token * on.vectors();
    const auto source = on.in_token(token, vector);
#pragma unroll 4
    for (int64_t slot = token * on.top_k; slot < (token + 1) * on.top_k; ++slot) {
      const int row = on.rows[slot];
      if (row == -1 || (row < 0 && on.spares_unused)) continue;
      const int target = row < 0 ? -2 - row : row;
      on.require(target);
      auto result = source;
      if (row < 0 || on.weights) {
        const auto weight = on.weight(slot);
#pragma unroll
        for (int e = 0; e < On::kCount; ++e) result.set(e, row < 0 ? 0 : weight * source[e]);
      }
      on.in_sorted(target, vector) = result;
    }
  }
}

// A thread takes kVectors of a row, and has them under way for kSlots of its slots. More than k
// would only cost registers, and so threads. Without a number of blocks to aim for, ptxas saves
// registers by making one load at a time.
template <class On, int kSlots, int kVectors>
__global__ void __launch_bounds__(kThreads, kSlots* kVectors < 4 || kSlots == 4 ? 4 : 3)
    combine_rows(const On on) {
  // Held as a Vector, each 16-bit value would take a register of its own.
  using Packed = std::conditional_t<sizeof(typename On::Vector) == 16, uint4, typename On::Vector>;
  const int team = on.vectors() / kVectors;
  follow_earlier_kernels();
  for (int64_t i = first_item(); i < on.tokens.rows * team; i += item_stride()) {
    const int64_t token = i / team, end = (token + 1) * on.top_k;
    const int vector = i - token * team;
    typename On::Sum sums[kVectors][On::kCount] = {};
    for (int64_t slot = token * on.top_k; slot < end; slot += kSlots) {
      int rows[kSlots], highest = -1;
#pragma unroll
      for (int j = 0; j < kSlots; ++j) {
        rows[j] = slot + j < end ? on.rows[slot + j] : -1;
        highest = max(highest, rows[j]);
      }
      if (highest < 0) continue;
      on.require(highest);
      Packed loaded[kSlots][kVectors] = {};
      typename On::Sum weights[kSlots] = {};
#pragma unroll
      for (int n = 0; n < kSlots * kVectors; ++n) {
        if (const int row = rows[n / kVectors]; row >= 0) {
          const auto& from = on.in_sorted(row, vector + n % kVectors * team);
          loaded[n / kVectors][n % kVectors] = read_once(reinterpret_cast<const Packed&>(from));
        }
      }
#pragma unroll
      for (int j = 0; j < kSlots; ++j) {
        if (rows[j] >= 0) weights[j] = on.weight(on.by_row ? rows[j] : slot + j);
      }
#pragma unroll
      for (int n = 0; n < kSlots * kVectors; ++n) {
        const int j = n / kVectors, v = n % kVectors;
        const auto& values = reinterpret_cast<const typename On::Vector&>(loaded[j][v]);
#pragma unroll
        for (int e = 0; e < On::kCount; ++e) sums[v][e] += weights[j] * values[e];
      }
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      typename On::Vector result;
#pragma unroll
      for (int e = 0; e < On::kCount; ++e) result.set(e, on.scale * sums[v][e]);
      on.in_token(token, vector + v * team) = result;
    }
  }
}

// A team of threads to each slot.
constexpr int kTeam = 32;

template <class On>
__global__ void __launch_bounds__(kThreads) dot_rows(const On on) {
  __shared__ typename On::Sum partial[kThreads];
  const int lane = threadIdx.x % kTeam;
  const int64_t slots = on.tokens.rows * on.top_k;
  for (int64_t i = first_item(); i - threadIdx.x < slots * kTeam; i += item_stride()) {
    const int64_t slot = i / kTeam, token = slot / on.top_k;
    const int row = slot < slots ? on.rows[slot] : -1;
    on.require(row);
    typename On::Sum sum = 0;
#pragma unroll 4
    for (int vector = lane; row >= 0 && vector < on.vectors(); vector += kTeam) {
      const auto x = on.in_token(token, vector), y = on.in_sorted(row, vector);
#pragma unroll
      for (int e = 0; e < On::kCount; ++e) sum += x[e] * y[e];
    }
    partial[threadIdx.x] = sum;
    for (int distance = kTeam / 2; distance > 0; distance /= 2) {
      __syncthreads();
      if (lane < distance) partial[threadIdx.x] += partial[threadIdx.x + distance];
    }
    if (lane == 0 && slot < slots) on.weights[slot] = partial[threadIdx.x];
    __syncthreads();
  }
}

// Calls f with the operands, in 16-byte vectors if they allow it.
template <class F>
void with_operands(const Move& move, F f) {
  const Stack &tokens = move.tokens, &sorted = move.sorted;
  auto call = [&](auto on) {
    on = {tokens,
          sorted,
          static_cast<const int*>(move.rows.data),
          static_cast<decltype(on.weights)>(move.weights.data),
          static_cast<int>(move.rows.columns),
          move.by_row,
          move.spares_unused,
          static_cast<decltype(on.scale)>(move.scale)};
    f(on);
  };
  auto with_element = [&](auto element) {
    using Element = decltype(element);
    const auto addresses =
        reinterpret_cast<uintptr_t>(tokens.data) | reinterpret_cast<uintptr_t>(sorted.data);
    const uintptr_t lengths = tokens.columns | tokens.row_stride | sorted.row_stride;
    if ((addresses | lengths * sizeof(Element)) % 16 == 0) {
      call(Operands<Element, 16 / sizeof(Element)>{});
    } else {
      call(Operands<Element, 1>{});
    }
  };
  if (tokens.dtype == DType::kBFloat16) return with_element(BFloat16{});
  if (tokens.dtype == DType::kFloat16) return with_element(__half{});
#ifndef __HIP_PLATFORM_AMD__
  if (tokens.dtype == DType::kE4M3) return with_element(__nv_fp8_e4m3{});
  if (tokens.dtype == DType::kE5M2) return with_element(__nv_fp8_e5m2{});
#endif
  return tokens.dtype == DType::kFloat32 ? with_element(float{}) : with_element(double{});
}

}  // namespace

void gather(const Queue& queue, const Move& move) {
  with_operands(move, [&](auto on) {
    launch_early(gather_rows<decltype(on)>, on.tokens.rows * on.vectors(), queue, on);
  });
}

void combine(const Queue& queue, const Move& move) {
  with_operands(move, [&](auto on) {
    using On = decltype(on);
    const int64_t items = on.tokens.rows * on.vectors();
    // Under two rows for each token, its slots would leave too few loads under way.
    const bool is_sparse = on.top_k == 1 || on.sorted.rows < 2 * on.tokens.rows;
    if (is_sparse && on.vectors() % 4 == 0 && sizeof(typename On::Sum) * On::kCount <= 32) {
      return launch_early(combine_rows<On, 1, 4>, items / 4, queue, on);
    }
    const auto kernel = on.top_k <= 2   ? combine_rows<On, 2, 1>
                        : on.top_k <= 4 ? combine_rows<On, 4, 1>
                                        : combine_rows<On, 8, 1>;
    launch_early(kernel, items, queue, on);
  });
}

void dots(const Queue& queue, const Move& move) {
  with_operands(move, [&](auto on) {
    launch(dot_rows<decltype(on)>, on.tokens.rows * on.top_k * kTeam, queue, on);
  });
}

}  // namespace grouped_gemm::routing
