// The small ring of buffers through which an epilogue transposes its tile into rows of the output.
// Staging a few rows at a time, not the whole tile, leaves the room for another pipeline stage.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/numeric_conversion.h>

#include <cute/arch/copy_sm90.hpp>

#include "cutlass_extensions/kernel/config.hpp"

namespace grouped_gemm {

// A buffer holds 32 rows of 16-bit values, as one box per slab.
struct alignas(1024) Staging {
  static constexpr int kBuffers = 3, kRows = 32, kBytes = 2 * kRows * kLineBytes;
  char buffers[kBuffers][kBytes];

  // Of that consumer, or of both.
  template <bool Both = false>
  __device__ static void sync(int consumer) {
    cutlass::arch::NamedBarrier::sync((1 + Both) * kWarpgroupThreads, kStaging + !Both * consumer);
  }
};

// Rounds two values into one register.
template <class Element>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  const auto pair =
      cutlass::NumericArrayConverter<Element, float, 2>::convert(cutlass::make_Array(low, high));
  return reinterpret_cast<const uint32_t&>(pair);
}

// Writes 16 of a slab's columns, packed in the accumulator's order, as 16 swizzled lines.
__device__ __forceinline__ void store_transposed(char* lines, const uint32_t* pairs) {
  // They are four 8 by 8 matrices, and each lane names one line of one of them.
  const int lane = threadIdx.x % 32, warp = threadIdx.x % kWarpgroupThreads / 32;
  char* to = lines + swizzled(lane / 16 * 8 + lane % 8, warp * 32 + lane / 8 % 2 * 16);
  cute::SM90_U16x8_STSM_T::copy(pairs[0], pairs[1], pairs[2], pairs[3],
                                *reinterpret_cast<cute::uint128_t*>(to));
}

}  // namespace grouped_gemm
