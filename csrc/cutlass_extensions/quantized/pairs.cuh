// Two 16-bit floats in a register, as the unpackers work on them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cutlass/numeric_types.h>

#include <type_traits>

#include "cutlass_extensions/quantized/weights.hpp"

namespace grouped_gemm {

inline constexpr uint32_t kBothHalves = 0x10001;

template <class Element>
struct Pairs {
  static constexpr bool kHalf = std::is_same_v<Element, cutlass::half_t>;
  using Pair = std::conditional_t<kHalf, __half2, __nv_bfloat162>;

  __device__ static Pair as_pair(uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }

  __device__ static Pair twice(float value) {
    if constexpr (kHalf) {
      return __float2half2_rn(value);
    } else {
      return __float2bfloat162_rn(value);
    }
  }
};

}  // namespace grouped_gemm
