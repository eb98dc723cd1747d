// Turns e4m3 values into 16-bit weights, by moving their bits as unpack_float4.cuh does.
#pragma once

#include "cutlass_extensions/quantized/pairs.cuh"

namespace grouped_gemm {

template <class Element>
class Fp8Unpacker : Pairs<Element> {
  using typename Pairs<Element>::Pair;
  using Pairs<Element>::kHalf, Pairs<Element>::as_pair, Pairs<Element>::twice;

 public:
  static constexpr bool kHasLean = false;

  // In fp16 the scale takes the factor that the values need, which also keeps a usual one normal.
  template <bool = false>
  __device__ __forceinline__ void set_group(const char* scales, const int8_t*, bool) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float scale = reinterpret_cast<const float*>(scales)[threadIdx.x % 32 / 4 + 8 * i];
      scale_[i] = twice(kHalf ? scale * 0x1p8f : scale);
    }
  }

  // Of the value at that place in each half of the word.
  template <bool>
  __device__ __forceinline__ Pair weights(uint32_t word, int place, int feature) const {
    constexpr int kShift = kHalf ? 1 : 4;  // how many more bits the exponent has
    constexpr uint32_t kSign = 0x8000 * kBothHalves, kRest = (0x7f00 >> kShift) * kBothHalves;
    const uint32_t high = place ? word : word << 8;
    const Pair value = as_pair((high & kSign) | (high >> kShift & kRest));
    return __hmul2_rn(kHalf ? value : __hmul2_rn(value, twice(0x1p120f)), scale_[feature]);
  }

 private:
  Pair scale_[2];
};

}  // namespace grouped_gemm
