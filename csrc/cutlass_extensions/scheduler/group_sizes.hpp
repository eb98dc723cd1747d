// The rows of each group, in either of the types that callers hold them in.
#pragma once

#include <cstdint>

#include "cutlass_extensions/host_device.hpp"

namespace grouped_gemm {

struct GroupSizes {
  const void* data;
  bool is_int64;
  int whole = 0;  // the size of the only group, if data is null
  // Null if the groups are packed. Otherwise the gaps follow the groups, here and in `data`, and
  // find_spans has checked them all.
  const int* starts = nullptr;

  GG_HOST_DEVICE int64_t operator[](int group) const {
    if (!data) return whole;
    return is_int64 ? static_cast<const int64_t*>(data)[group]
                    : static_cast<const int32_t*>(data)[group];
  }

  // More than any matrix has rows, yet safe to add to itself.
  static constexpr unsigned kTooMany = 3u << 29;

  // kTooMany stands for any size out of range. With no branch here, several loads can overlap.
  GG_HOST_DEVICE unsigned saturated(int group) const {
    const auto* words = static_cast<const unsigned*>(data) + (group << is_int64);
    const unsigned low = words[0], high = words[is_int64] * is_int64;
    return lesser(high ? kTooMany : low, kTooMany);
  }
};

}  // namespace grouped_gemm
