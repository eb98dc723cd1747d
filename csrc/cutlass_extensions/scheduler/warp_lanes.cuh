// The collectives that Cursor needs, on one warp.
#pragma once

namespace grouped_gemm {

struct WarpLanes {
  static constexpr int kCount = 32;
  static constexpr unsigned kAll = ~0u;

  __device__ static int index() { return threadIdx.x % kCount; }
  __device__ static int broadcast(int value, int lane) { return __shfl_sync(kAll, value, lane); }
  __device__ static int last(bool holds) { return kCount - 1 - __clz(__ballot_sync(kAll, holds)); }

  template <class T>
  __device__ static T inclusive_sum(T value) {
#pragma unroll
    for (int distance = 1; distance < kCount; distance *= 2) {
      T below = __shfl_up_sync(kAll, value, distance);
      if (index() >= distance) value += below;
    }
    return value;
  }

  // A trap, because an assert or a printf anywhere in a kernel makes ptxas serialise its wgmmas.
  __device__ static void require(bool holds) {
    if (!__all_sync(kAll, holds)) __trap();
  }
};

}  // namespace grouped_gemm
