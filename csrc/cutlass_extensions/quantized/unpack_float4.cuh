// Turns four-bit floats (e2m1) into weights. Their scales are powers of two (MXFP4), or e4m3
// (NVFP4).
//
// A small float whose bits are written at the low end of a wider one's exponent and the high end of
// its mantissa is the same number times a power of two, subnormals included.
#pragma once

#include "cutlass_extensions/quantized/pairs.cuh"

namespace grouped_gemm {

template <class Element, bool PowersOfTwo>
class Float4Unpacker : Pairs<Element> {
  using typename Pairs<Element>::Pair;
  using Pairs<Element>::kHalf, Pairs<Element>::as_pair, Pairs<Element>::twice;

 public:
  // In bf16, powers of two up to 1 leave room for the factor that the values need.
  static constexpr bool kHasLean = PowersOfTwo && !kHalf;
  __device__ static bool is_lean(const uint4& scales) {
    return ((scales.x | scales.y | scales.z | scales.w) & 0x80808080) == 0;
  }

  template <bool Lean = false>
  __device__ __forceinline__ void set_group(const char* scales, const int8_t*, bool) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t byte = reinterpret_cast<const uint8_t*>(scales)[threadIdx.x % 32 / 4 + 8 * i];
      if constexpr (!PowersOfTwo) {
        scale_[i] = __hmul2_rn(as_pair(byte * (kBothHalves << (kMantissa - 3))), power(kBias - 7));
      } else if constexpr (kHalf) {
        scale_[i] = twice(__uint_as_float(byte << 23));
      } else {
        scale_[i] = as_pair((byte + Lean * (kBias - 1)) * (kBothHalves << kMantissa));
      }
    }
  }

  // Of the value at that place in each half of the word.
  template <bool Lean>
  __device__ __forceinline__ Pair weights(uint32_t word, int place, int feature) const {
    constexpr uint32_t kSign = kBothHalves << 15, kRest = 7 * kBothHalves << (kMantissa - 1);
    const int low = place % 2 * 4;
    const uint32_t values = word >> (place / 2 * 8) & (15 * kBothHalves << low);
    const uint32_t for_sign = 1 << (12 - low), for_rest = 1 << (kMantissa - 1 - low);
    // In bf16 the two copies do not overlap, so one multiplication makes both.
    const uint32_t bits = kHalf ? (values * for_sign & kSign) | (values * for_rest & kRest)
                                : values * (for_sign + for_rest) & (kSign | kRest);
    if constexpr (Lean && kHasLean) return __hmul2_rn(as_pair(bits), scale_[feature]);
    return __hmul2_rn(__hmul2_rn(as_pair(bits), power(kBias - 1)), scale_[feature]);
  }

 private:
  static constexpr int kMantissa = kHalf ? 10 : 7, kBias = kHalf ? 15 : 127;

  __device__ static Pair power(int exponent) {
    return as_pair((exponent + kBias) * kBothHalves << kMantissa);
  }

  Pair scale_[2];
};

}  // namespace grouped_gemm
