// For code that kernels and the host share.
#pragma once

#if defined(__CUDACC__) || defined(__HIPCC__)
#define GG_HOST_DEVICE __host__ __device__ inline __attribute__((always_inline))
#else
#define GG_HOST_DEVICE inline
#endif

namespace grouped_gemm {

// Unsigned, so that a power of two makes a shift.
GG_HOST_DEVICE constexpr int divide_up(unsigned x, unsigned y) { return (x + y - 1) / y; }

template <class T>
GG_HOST_DEVICE constexpr T lesser(T x, T y) {
  return x < y ? x : y;
}

}  // namespace grouped_gemm
