// A warpgroup's part of a tile, in registers.
#pragma once

#include <cute/arch/mma_sm90.hpp>

#include "cutlass_extensions/kernel/config.hpp"

namespace grouped_gemm {

// values[slab][4 * j + 2 * h + c] holds
//   feature 64 * slab + thread_feature() + 8 * h,  column 8 * j + thread_column() + c.
template <int Slabs, int Width>
struct Accumulator {
  static constexpr int kSlabs = Slabs;
  static constexpr int kWidth = Width;
  static constexpr int kValues = Width / 2;

  float values[Slabs][kValues];

  // Which of the block's slabs that one is.
  __device__ static int block_slab(int slab) {
    return Slabs == 1 ? threadIdx.x / kWarpgroupThreads - 1 : slab;
  }

  // Calls f(value, slab, h) on each of this thread's values.
  template <class F>
  __device__ __forceinline__ void for_each(F f) {
#pragma unroll
    for (int slab = 0; slab < Slabs; ++slab) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) f(values[slab][i], slab, i / 2 % 2);
    }
  }

  // Keeps the compiler from moving accesses across the start or the end of the asynchronous MMAs.
  __device__ __forceinline__ void fence() {
    for_each([](float& value, int, int) { cute::warpgroup_fence_operand(value); });
  }
};

__device__ inline int thread_feature() {
  return threadIdx.x % kWarpgroupThreads / 32 * 16 + threadIdx.x % 32 / 4;
}

__device__ inline int thread_column() { return threadIdx.x % 4 * 2; }

}  // namespace grouped_gemm
