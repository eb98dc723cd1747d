// What the routing kernels need from CUDA or HIP. They assume no warp size.
#pragma once

#include <algorithm>
#include <cstdio>

#include "cutlass_extensions/overlap.cuh"
#include "grouped_gemm/runtime/persistent.hpp"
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

// A team is an aligned run of kTeam threads, all of which must call these. With kAll, so must the
// whole block, which is faster: teams that wait only for themselves drift apart, and run in turn.
template <int kTeam, bool kAll, class T>
__device__ T team_exchange(T value, int distance) {
  static_assert(kTeam < 32);
#ifdef __HIP_PLATFORM_AMD__
  return __shfl_xor(value, distance);
#else
  const unsigned team = ((1u << kTeam) - 1) << (threadIdx.x % 32 / kTeam * kTeam);
  return __shfl_xor_sync(kAll ? ~0u : team, value, distance);
#endif
}

template <int kTeam, bool kAll, class T, class F>
__device__ T team_reduce(T value, F f) {
#pragma unroll
  for (int distance = 1; distance < kTeam; distance *= 2) {
    value = f(value, team_exchange<kTeam, kAll>(value, distance));
  }
  return value;
}

template <int kTeam, bool kAll = false>
__device__ float team_sum(float value) {
  return team_reduce<kTeam, kAll>(value, [](float x, float y) { return x + y; });
}

inline constexpr int kThreads = 256;

// Kernels loop over their items by these, so no grid dimension limits a problem.
__device__ inline int64_t first_item() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ inline int64_t item_stride() { return int64_t{gridDim.x} * kThreads; }

inline unsigned blocks_for(int64_t items) {
  return std::min<int64_t>((items + kThreads - 1) / kThreads, 1 << 20);
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t items, const Queue& queue,
            const Arguments&... arguments) {
  if (items == 0) return;
  kernel<<<blocks_for(items), kThreads, 0, static_cast<GPU(Stream_t)>(queue.stream)>>>(
      arguments...);
  check(GPU_CALL(GetLastError)(), "a routing kernel's launch");
}

// For a kernel whose items follow the used rows. A block that finds none would still cost time.
inline int64_t items_within(UsedRows used, int64_t items, const Queue& queue) {
  return used.list ? std::min<int64_t>(items, 16 * kThreads * queue.sms) : items;
}

// As `launch`, for a kernel that calls follow_earlier_kernels.
template <class... Parameters>
void launch_early(void (*kernel)(Parameters...), int64_t items, const Queue& queue,
                  std::common_type_t<Parameters>... arguments) {
#ifdef __HIP_PLATFORM_AMD__
  launch(kernel, items, queue, arguments...);
#else
  void* pointers[] = {&arguments...};
  if (items == 0) return;
  launch_overlapping(reinterpret_cast<const void*>(kernel), blocks_for(items), kThreads, 0,
                     pointers, queue);
#endif
}

// Stops the kernel on a bad expert id. A dropped slot gets the key after the last expert's.
__device__ inline unsigned key_of(int64_t id, int experts) {
  if (id < -1 || id > experts) {
    fail(
        "grouped_gemm: expert_ids has %lld; expected 0 to %lld, or -1 or %lld for a dropped slot\n",
        id, experts - 1, experts);
  }
  return id < 0 ? experts : id;
}

// Of a routing weight of any float type.
template <class T>
__device__ T read_weight(const Stack& weights, int64_t index) {
  const void* data = weights.data;
  if (weights.dtype == DType::kFloat32) return static_cast<const float*>(data)[index];
  if (weights.dtype == DType::kFloat64) return static_cast<const double*>(data)[index];
  return weights.dtype == DType::kFloat16
             ? static_cast<float>(static_cast<const __half*>(data)[index])
             : static_cast<float>(static_cast<const BFloat16*>(data)[index]);
}

}  // namespace grouped_gemm::routing
