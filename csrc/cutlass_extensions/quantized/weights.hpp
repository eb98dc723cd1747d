// A stack of quantised matrices [N, K], as grouped_gemm/quant/formats packs it. Plain C++.
//
// A matrix is cut into strips of 16 features, and a strip along the depth into pieces of 512 bytes.
// In a piece, each lane of a warp finds 16 bytes that hold its own part of an MMA's operand A.
#pragma once

#include <cstdint>

#include "cutlass_extensions/host_device.hpp"

namespace grouped_gemm {

inline constexpr int kStrip = GG_STRIP, kPieceBytes = 512;
inline constexpr int kRun = 32;  // the depth of the smallest group that shares a scale

GG_HOST_DEVICE constexpr int piece_depth(int bits) { return kPieceBytes * 8 / bits / kStrip; }

struct QuantizedWeights {
  const char* values;   // [matrices, strips, pieces, 512]
  const float* scales;  // [matrices, strips, groups, 16]
  const int8_t* zeros;  // likewise, or null
  int matrices, features, depth;
  int strips, pieces, groups;
  int bits;
  int group_shift;  // depth k lies in group k >> group_shift

  // Depths past the end, whose products are never used, fall into the last group.
  GG_HOST_DEVICE int group(int k) const { return lesser(k >> group_shift, groups - 1); }
};

}  // namespace grouped_gemm
