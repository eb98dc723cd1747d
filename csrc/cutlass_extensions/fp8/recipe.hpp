// The arithmetic of FP8's scales, and the order of its values. Plain C++, so the host can test it.
#pragma once

#include <cstdint>

#include "cutlass_extensions/host_device.hpp"

namespace grouped_gemm::fp8 {

inline constexpr int kBlock = 128;  // the depth that a block's scale covers
inline constexpr int kRun = 16;     // values that are put in order together

// Which of a run's depths lies at that place. The packed weights have this order, since it suits
// the 16-bit MMAs. Rows are cast to the same, so that the FP8 MMAs take the weights as they lie.
GG_HOST_DEVICE constexpr int depth_at(int place) {
  return place % 2 * 8 + place / 4 * 2 + place / 2 % 2;
}

// A line's scale and its inverse, as the bits of floats. It is the least power of two that brings
// the line's peak down to 448, or NaN if the peak is not finite.
struct LineScale {
  uint32_t scale, inverse;

  // From the bits of the peak's magnitude.
  GG_HOST_DEVICE static LineScale of(uint32_t peak) {
    if (peak >= 0x7f800000) return {0x7fffffff, 0x7fffffff};
    const int wanted = static_cast<int>((peak + 0x1fffff) >> 23) - 8;  // 448 is 1.75 * 2^8
    const uint32_t exponent = wanted < 1 ? 1 : lesser(wanted, 127 + 119);
    return {exponent << 23, (254 - exponent) << 23};
  }
};

}  // namespace grouped_gemm::fp8
