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
      if (1 << group_shift < kBlock) {
        from_integers<true>(words, scales, zeros, group_shift);
      } else {
        from_integers<false>(words, scales, zeros, group_shift);
      }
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

  // By a table of the 16 values for each group, of which each of a feature's four lanes makes a
  // quarter. Less its zero point, a value is at most 15, so it has room to be 16 times that.
  template <bool Several>
  __device__ __forceinline__ void from_integers(const uint32_t (&words)[2 * kSlices],
                                                const char* scales, const int8_t* zeros,
                                                int group_shift) {
    constexpr int kGroups = Several ? kSlices : 1;
    const float lowest = static_cast<int>(threadIdx.x << 30) >> 28;  // of this lane's quarter
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float own[kGroups], from[kGroups], most = 0;
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        const int at = (32 * g >> group_shift) * kStrip + threadIdx.x % 32 / 4 + 8 * i;
        own[g] = reinterpret_cast<const float*>(scales)[at];
        from[g] = zeros ? lowest - zeros[at] : lowest;
        most = fmaxf(most, fabsf(own[g]));
      }
      units[i] = Several ? most / 16 : own[0];
      uint32_t table[4];
#pragma unroll
      for (int s = 0; s < kSlices; ++s) {
        if (s < kGroups) {
          const float ratio = Several ? own[s] * inverse(units[i]) : 1;
          auto pair = [&](int n) -> uint32_t {
            return __nv_cvt_float2_to_fp8x2({(from[s] + n) * ratio, (from[s] + n + 1) * ratio},
                                            __NV_SATFINITE, __NV_E4M3);
          };
          const uint32_t quarter = pair(0) | pair(2) << 16;
#pragma unroll
          for (int q = 0; q < 4; ++q) table[q] = __shfl_sync(~0u, quarter, q, 4);
        }
        const uint32_t word = words[2 * s + i];
#pragma unroll
        for (int run = 0; run < 2; ++run) {
          const uint32_t low = low_bits(word, run), is_high = high_bits<true>(word, run);
          a[s][2 * run + i] = permute(table[0], table[1], low) & ~is_high |
                              permute(table[2], table[3], low) & is_high;
        }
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
        const uint32_t word = words[2 * s + i];
#pragma unroll
        for (int run = 0; run < 2; ++run) {
          const uint32_t* from = table[run % kEach];
          a[s][2 * run + i] = high_bits<false>(word, run) & 0x80808080 |
                              permute(from[0], from[1], low_bits(word, run));
        }
      }
    }
  }

  // A run's four values are bytes 0 and 2 of the word, or 1 and 3, and so in the order of depth_at.
  // This gives each one's low three bits, as a selector,
  __device__ __forceinline__ static uint32_t low_bits(uint32_t word, int run) {
    return permute(word & 0x77777777, 0, run ? 0x31 : 0x20);
  }

  // and this its high bit: as that of a byte, or with Fills as all of the byte's.
  template <bool Fills>
  __device__ __forceinline__ static uint32_t high_bits(uint32_t word, int run) {
    return permute(word * 16, word, (run ? 0x7351 : 0x6240) | Fills * 0x8888);
  }

  // __byte_perm would clear the bit of each selector that asks for a sign's copies.
  __device__ __forceinline__ static uint32_t permute(uint32_t x, uint32_t y, uint32_t selector) {
    asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selector) : "r"(x), "r"(y));
    return selector;
  }
};

}  // namespace grouped_gemm::fp8
