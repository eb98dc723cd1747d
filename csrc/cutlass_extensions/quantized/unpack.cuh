// Turns packed integers into the registers of an MMA's operand A, as (value - zero) * scale.
//
// An integer that is written over the low bits of 128.0 (bf16) or 1024.0 (fp16) adds itself to that
// number, so two conversions cost one logic instruction and one exact subtraction. The idea is
// FasterTransformer's.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cutlass/numeric_types.h>

#include <type_traits>

#include "cutlass_extensions/quantized/weights.hpp"

namespace grouped_gemm {

// For the two features of a strip that a lane holds: lane / 4, and 8 more.
template <class Element, int Bits>
class Unpacker {
 public:
  static constexpr int kSliceDepth = 16;
  static constexpr int kPieceSlices = piece_depth(Bits) / kSliceDepth;
  // bf16 has room for seven bits. The eighth lands in the exponent, and makes 128.0 into 256.0.
  // That takes a subtraction of its own, so symmetric weights gain by skipping the zero point's.
  static constexpr bool kSplit = std::is_same_v<Element, cutlass::bfloat16_t> && Bits == 8;

  // Takes one group's 16 scales, and its zero points if there are any.
  __device__ __forceinline__ void set_group(const float* scales, const int8_t* zeros,
                                            bool has_zeros) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int feature = threadIdx.x % 32 / 4 + 8 * i;
      const int zero = has_zeros ? zeros[feature] : 0;
      scale_[i] = twice(scales[feature]);
      zero_[i] = kSplit ? twice(zero) : as_pair(kOffset + zero * kBothHalves);
    }
  }

  // a[i] holds feature lane / 4 + 8 * (i % 2), at the depths 2 * (lane % 4) + 8 * (i / 2) and 1
  // more.
  template <bool Symmetric = false>
  __device__ __forceinline__ void slice(const uint4& piece, int index, uint32_t (&a)[4]) const {
    const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
    constexpr int kWordSlices = kPieceSlices / 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = words[index / kWordSlices * 2 + i % 2];
      Pair value = convert(word >> Bits * (index % kWordSlices * 2 + i / 2));
      if constexpr (!(Symmetric && kSplit)) value = __hsub2_rn(value, zero_[i % 2]);
      const Pair scaled = __hmul2_rn(value, scale_[i % 2]);
      a[i] = reinterpret_cast<const uint32_t&>(scaled);
    }
  }

 private:
  static constexpr bool kHalf = std::is_same_v<Element, cutlass::half_t>;
  using Pair = std::conditional_t<kHalf, __half2, __nv_bfloat162>;
  static constexpr uint32_t kBothHalves = 0x10001;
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

  __device__ static Pair as_pair(uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }

  __device__ static Pair twice(float value) {
    if constexpr (kHalf) {
      return __float2half2_rn(value);
    } else {
      return __float2bfloat162_rn(value);
    }
  }

  Pair scale_[2], zero_[2];
};

}  // namespace grouped_gemm
