// Turns packed integers into the registers of an MMA's operand A, as (value - zero) * scale.
//
// An integer that is written over the low bits of 128.0 (bf16) or 1024.0 (fp16) adds itself to that
// number, so two conversions cost one logic instruction and one exact subtraction. The idea is
// FasterTransformer's.
#pragma once

#include "cutlass_extensions/quantized/pairs.cuh"

namespace grouped_gemm {

template <class Element, int Bits>
class IntegerUnpacker : Pairs<Element> {
  using typename Pairs<Element>::Pair;
  using Pairs<Element>::kHalf, Pairs<Element>::as_pair, Pairs<Element>::twice;

 public:
  // bf16 has room for seven bits. The eighth lands in the exponent, and makes 128.0 into 256.0.
  // That takes a subtraction of its own, so symmetric weights gain by skipping the zero point's.
  static constexpr bool kSplit = std::is_same_v<Element, cutlass::bfloat16_t> && Bits == 8;

  static constexpr bool kHasLean = false;

  template <bool = false>
  __device__ __forceinline__ void set_group(const char* scales, const int8_t* zeros,
                                            bool has_zeros) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int feature = threadIdx.x % 32 / 4 + 8 * i;
      const int zero = has_zeros ? zeros[feature] : 0;
      scale_[i] = twice(reinterpret_cast<const float*>(scales)[feature]);
      zero_[i] = kSplit ? twice(zero) : as_pair(kOffset + zero * kBothHalves);
    }
  }

  // Of the value at that place in each half of the word.
  template <bool Symmetric>
  __device__ __forceinline__ Pair weights(uint32_t word, int place, int feature) const {
    Pair value = convert(word >> Bits * place);
    if constexpr (!(Symmetric && kSplit)) value = __hsub2_rn(value, zero_[feature]);
    return __hmul2_rn(value, scale_[feature]);
  }

 private:
  static constexpr uint32_t kBase = (kHalf ? 0x6400 : 0x4300) * kBothHalves;
  static constexpr uint32_t kSign = kBothHalves << (Bits - 1), kMask = 2 * kSign - kBothHalves;
  // Flipping the sign bit makes a value unsigned. This is then what a zero turns into.
  static constexpr uint32_t kOffset = kBase | kSign;

  __device__ __forceinline__ static Pair convert(uint32_t word) {
    if constexpr (kSplit) {
      return __hsub2_rn(insert<kMask - kSign, kBase>(word), insert<kSign, kBase>(word));
    } else {
      return insert<kMask, kOffset>(word);
    }
  }

  // (word & Mask) ^ Over. With two constants, the compiler would make two instructions of it.
  template <uint32_t Mask, uint32_t Over>
  __device__ __forceinline__ static Pair insert(uint32_t word) {
    constexpr int kTruthTable = (0xf0 & 0xcc) ^ 0xaa;
    asm("lop3.b32 %0, %0, %1, %2, %3;" : "+r"(word) : "n"(Mask), "n"(Over), "n"(kTruthTable));
    return as_pair(word);
  }

  Pair scale_[2], zero_[2];
};

}  // namespace grouped_gemm
