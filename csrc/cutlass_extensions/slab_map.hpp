// Which features a block's two slabs hold.
#pragma once

#include "cutlass_extensions/kernel/config.hpp"

namespace grouped_gemm {

struct SlabMap {
  int shift;
  int offsets[2];

  // 128 consecutive features.
  static constexpr SlabMap plain() { return {0, {0, kSlab}}; }

  // The same 64 features of two halves, such as a gate and its up projection.
  static constexpr SlabMap paired(int first, int second) { return {1, {first, second}}; }

  GG_HOST_DEVICE int feature(const Tile& tile, int slab) const {
    return (tile.feature >> shift) + offsets[slab];
  }
};

}  // namespace grouped_gemm
