// What the routing kernels need from CUDA or HIP. They assume no warp size.
#pragma once

#include <algorithm>
#include <cstdio>

#include "grouped_gemm/runtime/platform.hpp"
#include "grouped_gemm/runtime/problem.hpp"

#ifdef __HIP_PLATFORM_AMD__
#include <hip/hip_bfloat16.h>
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

namespace grouped_gemm::routing {

#ifdef __HIP_PLATFORM_AMD__
using BFloat16 = hip_bfloat16;
__device__ inline void trap() { __builtin_trap(); }
#else
using BFloat16 = __nv_bfloat16;
__device__ inline void trap() { __trap(); }
#endif

// Prints why, and stops the kernel.
template <class... Values>
[[noreturn]] __device__ void fail(const char* format, Values... values) {
  printf(format, static_cast<long long>(values)...);
  trap();
  __builtin_unreachable();
}

// Loads what nothing will read again.
template <class T>
__device__ T read_once(const T& from) {
  return from;
}
#ifndef __HIP_PLATFORM_AMD__
__device__ inline uint4 read_once(const uint4& from) { return __ldcs(&from); }
#endif

// The sum over each aligned run of kTeam threads, all of which must call it.
template <int kTeam>
__device__ float team_sum(float value) {
  static_assert(kTeam < 32);
#pragma unroll
  for (int distance = 1; distance < kTeam; distance *= 2) {
#ifdef __HIP_PLATFORM_AMD__
    value += __shfl_xor(value, distance);
#else
    const unsigned team = ((1u << kTeam) - 1) << (threadIdx.x % 32 / kTeam * kTeam);
    value += __shfl_xor_sync(team, value, distance);
#endif
  }
  return value;
}

inline constexpr int kThreads = 256;

// Kernels loop over their items by these, so no grid dimension limits a problem.
__device__ inline int64_t first_item() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ inline int64_t item_stride() { return int64_t{gridDim.x} * kThreads; }

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t items, const Queue& queue,
            const Arguments&... arguments) {
  if (items == 0) return;
  const unsigned blocks = std::min<int64_t>((items + kThreads - 1) / kThreads, 1 << 20);
  kernel<<<blocks, kThreads, 0, static_cast<GPU(Stream_t)>(queue.stream)>>>(arguments...);
  check(GPU_CALL(GetLastError)(), "a routing kernel's launch");
}

}  // namespace grouped_gemm::routing
