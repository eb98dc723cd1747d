// Turns packed weights into the registers of an MMA's operand A.
#pragma once

#include "cutlass_extensions/quantized/unpack_float4.cuh"
#include "cutlass_extensions/quantized/unpack_fp8.cuh"
#include "cutlass_extensions/quantized/unpack_integer.cuh"

namespace grouped_gemm {

inline constexpr int kSliceDepth = 16;

template <class Element, Format format>
using UnpackerBase =
    std::conditional_t<format == Format::kFp8, Fp8Unpacker<Element>,
                       std::conditional_t<format == Format::kMxfp4 || format == Format::kNvfp4,
                                          Float4Unpacker<Element, format == Format::kMxfp4>,
                                          IntegerUnpacker<Element, layout_of(format).bits>>>;

// For the two features of a strip that a lane holds: lane / 4, and 8 more. Its base has
// set_group(scales, zeros, has_zeros), which takes one group's 16 scales and zero points.
template <class Element, Format format>
struct Unpacker : UnpackerBase<Element, format> {
  static constexpr int kPieceDepth = layout_of(format).piece_depth();
  static constexpr int kPieceSlices = kPieceDepth / kSliceDepth;
  static constexpr int kGroupBytes = layout_of(format).group_bytes;
  static constexpr int kSmallestGroup = layout_of(format).smallest_group;
  static constexpr bool kFixedGroup = layout_of(format).fixed_group;
  static constexpr int kHeadBytes = layout_of(format).head_bytes;

  static constexpr bool kByWord = format == Format::kFp8;

  // This lane's part of a piece.
  __device__ __forceinline__ static uint4 part_of(const void* piece) {
    const int lane = threadIdx.x % 32;
    if constexpr (!kByWord) return static_cast<const uint4*>(piece)[lane];
    const uint32_t* words = static_cast<const uint32_t*>(piece) + lane;
    return {words[0], words[32], words[64], words[96]};
  }

  // a[i] holds feature lane / 4 + 8 * (i % 2), at the depths 2 * (lane % 4) + 8 * (i / 2) and 1
  // more. Lean promises that there are no zero points, or that is_lean holds for the scales.
  template <bool Lean = false>
  __device__ __forceinline__ void slice(const uint4& piece, int index, uint32_t (&a)[4]) const {
    const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
    constexpr int kWordSlices = kPieceSlices / 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = this->template weights<Lean>(words[index / kWordSlices * 2 + i % 2],
                                                     index % kWordSlices * 2 + i / 2, i % 2);
      a[i] = reinterpret_cast<const uint32_t&>(pair);
    }
  }

  __device__ static const char* group_scales(const QuantizedWeights& weights, int64_t strip,
                                             int group) {
    return weights.scales + strip * weights.scale_bytes + kHeadBytes + group * kGroupBytes;
  }

  // What the sums of that one of the lane's features are yet to be multiplied by. A head holds each
  // feature's multiplier, and then each one's divisor.
  __device__ static float factor(const QuantizedWeights& weights, int64_t strip, int which) {
    if constexpr (kHeadBytes == 0) return 1;
    const float* head =
        reinterpret_cast<const float*>(weights.scales + strip * weights.scale_bytes);
    const int feature = threadIdx.x % 32 / 4 + 8 * which;
    return __fdividef(head[feature], head[kStrip + feature]);
  }
};

}  // namespace grouped_gemm
