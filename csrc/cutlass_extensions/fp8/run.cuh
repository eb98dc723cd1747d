// 16-bit values on their way to e4m3, two to a word.
#pragma once

#include <cuda_fp8.h>
#include <cutlass/numeric_conversion.h>

#include "cutlass_extensions/fp8/recipe.hpp"

namespace grouped_gemm::fp8 {

// The largest magnitude so far. As integers, magnitudes keep their order, with NaN above infinity.
class Peak {
 public:
  __device__ void add(uint32_t pair) { both_ = __vmaxu2(both_, pair & 0x7fff7fff); }
  __device__ uint32_t magnitude() const { return max(both_ & 0xffff, both_ >> 16); }

 private:
  uint32_t both_ = 0;
};

template <class Element>
__device__ float widen(uint16_t bits) {
  return static_cast<float>(Element::bitcast(bits));
}

template <class Element>
__device__ LineScale scale_of(uint32_t magnitude) {
  return LineScale::of(__float_as_uint(widen<Element>(magnitude)));
}

template <class Element>
__device__ uint16_t encode_pair(uint16_t low, uint16_t high, const LineScale& scale) {
  const float inverse = __uint_as_float(scale.inverse);
  return __nv_cvt_float2_to_fp8x2({widen<Element>(low) * inverse, widen<Element>(high) * inverse},
                                  __NV_SATFINITE, __NV_E4M3);
}

// The pair's FP8 values, in its own type.
template <class Element>
__device__ uint32_t round_pair(uint32_t pair, const LineScale& scale) {
  const float2 values = __half22float2(
      __nv_cvt_fp8x2_to_halfraw2(encode_pair<Element>(pair, pair >> 16, scale), __NV_E4M3));
  const auto rounded = cutlass::NumericArrayConverter<Element, float, 2>::convert(
      cutlass::make_Array(values.x, values.y));
  return reinterpret_cast<const uint32_t&>(rounded);
}

// Undoes the order of depth_at.
__device__ inline uint4 in_first_order(const uint4& run) {
  constexpr int kEven = 0x6420, kOdd = 0x7531;
  return {__byte_perm(run.x, run.y, kEven), __byte_perm(run.z, run.w, kEven),
          __byte_perm(run.x, run.y, kOdd), __byte_perm(run.z, run.w, kOdd)};
}

// kRun consecutive values of a line.
struct Run {
  uint32_t pairs[kRun / 2];

  // From that column of an aligned line. Past its end they are zeros.
  __device__ __forceinline__ static Run load(const void* line, int column, int columns) {
    const uint16_t* from = static_cast<const uint16_t*>(line) + column;
    Run run = {};
    if (column + kRun <= columns) {
      const uint4 a = reinterpret_cast<const uint4*>(from)[0],
                  b = reinterpret_cast<const uint4*>(from)[1];
      run = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    } else if (column < columns) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (column + i < columns) run.pairs[i / 2] |= uint32_t{from[i]} << i % 2 * 16;
      }
    }
    return run;
  }

  // In the order of depth_at.
  template <class Element>
  __device__ __forceinline__ uint4 encode(const LineScale& scale) const {
    auto at = [&](int place) { return pairs[depth_at(place) / 2] >> depth_at(place) % 2 * 16; };
    auto pair = [&](int i) -> uint32_t { return encode_pair<Element>(at(i), at(i + 1), scale); };
    auto word = [&](int i) { return pair(4 * i) | pair(4 * i + 2) << 16; };
    return {word(0), word(1), word(2), word(3)};
  }
};

}  // namespace grouped_gemm::fp8
