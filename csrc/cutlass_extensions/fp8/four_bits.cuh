// Turns 128 of the depth of four-bit weights into e4m3, in the registers of the MMAs' operand A.
//
// A feature's largest scale there applies to the sums. A smaller one's ratio to it goes into the
// values, which rounds them unless it is a power of two. grouped_gemm/quant/formats does the same.
#pragma once

#include <cuda_fp8.h>

#include "cutlass_extensions/fp8/recipe.hpp"
#include "cutlass_extensions/quantized/unpack.cuh"

namespace grouped_gemm::fp8 {

// For a lane's two features, from a warp's strip in shared memory.
template <Format format>
struct FourBits {
  static constexpr int kSlices = 4;  // of 32 of the depth, which for one feature is a packed word
  uint32_t a[kSlices][4];            // by slice, and then as Unpacker::slice has them
  float units[2];                    // of each feature's sums

  // The scales and zero points, which may be null, are the first group's.
  __device__ __forceinline__ FourBits(const char* values, const char* scales, const int8_t* zeros,
                                      int group_shift) {
    const uint4 low = Half::part_of(values), high = Half::part_of(values + kPieceBytes);
    const uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    if constexpr (format == Format::kInt4) {
      from_integers(words, scales, zeros, group_shift);
    } else {
      from_floats(words, reinterpret_cast<const uint8_t*>(scales) + threadIdx.x % 32 / 4);
    }
  }

 private:
  using Half = Unpacker<cutlass::half_t, format>;

  __device__ static float inverse(float unit) {
    return unit >= 0x1p-126f ? __fdividef(1, unit) : 0;
  }

  __device__ static uint32_t to_e4m3(const __half2& low, const __half2& high) {
    return __nv_cvt_halfraw2_to_fp8x2(low, __NV_SATFINITE, __NV_E4M3) |
           __nv_cvt_halfraw2_to_fp8x2(high, __NV_SATFINITE, __NV_E4M3) << 16;
  }

  // By way of fp16. Less its zero point, a value is at most 15, so it has room to be 16 times that.
  __device__ __forceinline__ void from_integers(const uint32_t (&words)[2 * kSlices],
                                                const char* scales, const int8_t* zeros,
                                                int group_shift) {
    const bool has_several = 1 << group_shift < kBlock;
    auto group = [&](int slice) { return 32 * slice >> group_shift; };
    float inverses[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float* own = reinterpret_cast<const float*>(scales) + threadIdx.x % 32 / 4 + 8 * i;
      float most = fabsf(*own);
      if (has_several) {
#pragma unroll
        for (int s = 1; s < kSlices; ++s) most = fmaxf(most, fabsf(own[group(s) * kStrip]));
      }
      units[i] = most / 16, inverses[i] = inverse(units[i]);
    }
    Half half;
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      if (s == 0 || has_several) {
        const int g = s ? group(s) : 0;
        half.set_group(scales + g * Half::kGroupBytes, zeros + g * kStrip, zeros, inverses);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        auto pair = [&](int place) {
          return half.template weights<false>(words[2 * s + i % 2], i / 2 * 2 + place, i % 2);
        };
        a[s][i] = __byte_perm(to_e4m3(pair(0), pair(1)), 0, 0x3120);  // in the order of depth_at
      }
    }
  }

  // By a table of the eight magnitudes for each group. Four lanes have the same features, and each
  // makes a quarter of the tables. A magnitude is at most 6, so it has room to be 64 times that.
  __device__ __forceinline__ void from_floats(const uint32_t (&words)[2 * kSlices],
                                              const uint8_t* scales) {
    constexpr int kEach = 32 / Half::kSmallestGroup;  // groups in a slice
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float own[kEach], most = 0;
#pragma unroll
      for (int g = 0; g < kEach; ++g) {
        const unsigned byte = scales[(threadIdx.x % 4 * kEach + g) * kStrip + 8 * i];
        own[g] = format == Format::kMxfp4 ? __uint_as_float(byte << 23)
                                          : 256 * __half2float(__ushort_as_half(byte << 7));
        most = fmaxf(most, own[g]);
      }
      most = fmaxf(most, __shfl_xor_sync(~0u, most, 1));
      units[i] = fmaxf(most, __shfl_xor_sync(~0u, most, 2)) / 64;
      uint32_t tables[kEach][2];
#pragma unroll
      for (int g = 0; g < kEach; ++g) {
        const __half2 ratio = __float2half2_rn(own[g] * inverse(units[i]));
        auto times = [&](float x, float y) { return __hmul2_rn(__floats2half2_rn(x, y), ratio); };
        tables[g][0] = to_e4m3(times(0, 0.5f), times(1, 1.5f));
        tables[g][1] = to_e4m3(times(2, 3), times(4, 6));
      }
#pragma unroll
      for (int s = 0; s < kSlices; ++s) {
        uint32_t table[kEach][2];
#pragma unroll
        for (int n = 0; n < 2 * kEach; ++n) {
          table[n / 2][n % 2] = __shfl_sync(~0u, tables[n / 2][n % 2], s, 4);
        }
        // A run's values are bytes 0 and 2 of the word, or 1 and 3.
        const uint32_t word = words[2 * s + i], magnitudes = word & 0x77777777;
#pragma unroll
        for (int run = 0; run < 2; ++run) {
          const uint32_t* from = table[run % kEach];
          const uint32_t signs = __byte_perm(word << 4, word, run ? 0x7351 : 0x6240);
          a[s][2 * run + i] =
              signs & 0x80808080 | look_up(from, __byte_perm(magnitudes, 0, run ? 0x31 : 0x20));
        }
      }
    }
  }

  // As __byte_perm, which would first clear bits of the selector that are clear already.
  __device__ __forceinline__ static uint32_t look_up(const uint32_t* table, uint32_t selector) {
    asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selector) : "r"(table[0]), "r"(table[1]));
    return selector;
  }
};

}  // namespace grouped_gemm::fp8
