// A stack of quantised matrices [N, K], as grouped_gemm/quant/formats packs it. Plain C++.
//
// A matrix is cut into strips of 16 features, and a strip along the depth into pieces of 512 bytes.
// In a piece, each lane of a warp finds 16 bytes that hold its own part of an MMA's operand A.
// They lie together, except in FP8, which has all lanes' first words, then their second ones, and
// so on. That makes its strip [runs of 16 depths, 16 features, 16 bytes], which wgmma can read.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <type_traits>

#include "cutlass_extensions/host_device.hpp"

namespace grouped_gemm {

inline constexpr int kStrip = GG_STRIP, kPieceBytes = 512;
inline constexpr int kRun = 32;  // the depth of the smallest group of integers that shares a scale

enum class Format { kPlain, kInt4, kInt8, kMxfp4, kNvfp4, kFp8 };
// Python passes them by these names.
inline constexpr const char* kFormatNames[] = {"plain", "int4", "int8", "mxfp4", "nvfp4", "fp8"};

// How much room a format takes. Its Unpacker says what the bits mean.
struct Layout {
  int bits;
  int group_bytes;     // of the scales of one group of a strip
  int smallest_group;  // along the depth
  bool fixed_group;    // whether that is its only size of group
  int head_bytes;      // of a strip's scales, before the first group's

  GG_HOST_DEVICE constexpr int piece_depth() const { return kPieceBytes * 8 / bits / kStrip; }
};

GG_HOST_DEVICE constexpr Layout layout_of(Format format) {
  static_assert(sizeof(kFormatNames) / sizeof(char*) == 6, "a new format needs its line here");
  if (format == Format::kMxfp4) return {4, kStrip, 32, true, 0};
  if (format == Format::kNvfp4) return {4, kStrip, 16, true, 8 * kStrip};
  const int bits = format == Format::kPlain ? 16 : format == Format::kInt4 ? 4 : 8;
  return {bits, 4 * kStrip, kRun, false, 0};
}

// Calls f with a quantised format as a constant.
template <class F>
auto with_format(Format format, F f) {
  if (format == Format::kInt4) return f(std::integral_constant<Format, Format::kInt4>{});
  if (format == Format::kInt8) return f(std::integral_constant<Format, Format::kInt8>{});
  if (format == Format::kFp8) return f(std::integral_constant<Format, Format::kFp8>{});
  if (format == Format::kMxfp4) return f(std::integral_constant<Format, Format::kMxfp4>{});
  if (format == Format::kNvfp4) return f(std::integral_constant<Format, Format::kNvfp4>{});
  throw std::invalid_argument("the weight's format has no unpacker");
}

struct QuantizedWeights {
  const char* values;   // [matrices, strips, pieces, 512]
  const char* scales;   // [matrices, strips, scale_bytes]
  const int8_t* zeros;  // [matrices, strips, groups, 16], or null
  int matrices, features, depth;
  int strips, pieces, groups, scale_bytes;
  Format format;
  int group_shift;  // depth k lies in group k >> group_shift

  // Depths past the end, whose products are never used, fall into the last group.
  GG_HOST_DEVICE int group(int k) const { return lesser(k >> group_shift, groups - 1); }
  // Likewise for strips. The result counts those of all matrices.
  GG_HOST_DEVICE int64_t strip(int matrix, int index) const {
    return int64_t{matrix} * strips + lesser(index, strips - 1);
  }
};

}  // namespace grouped_gemm
