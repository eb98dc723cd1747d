// The rows of each group, in either of the types that callers hold them in.
#pragma once

#include <cstdint>

#include "cutlass_extensions/host_device.hpp"

namespace grouped_gemm {

struct GroupSizes {
  const void* data;
  bool is_int64;
  int whole = 0;  // the size of the only group, if data is null

  GG_HOST_DEVICE int64_t operator[](int group) const {
    if (!data) return whole;
    return is_int64 ? static_cast<const int64_t*>(data)[group]
                    : static_cast<const int32_t*>(data)[group];
  }
};

}  // namespace grouped_gemm
