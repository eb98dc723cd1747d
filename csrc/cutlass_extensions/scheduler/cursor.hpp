// Finds the tile with a given index by scanning the group sizes, one group to a lane. Plain C++:
// `Lanes` is a warp in the kernel and a few threads in the host's test.
#pragma once

#include <cstdint>

#include "cutlass_extensions/scheduler/group_sizes.hpp"
#include "cutlass_extensions/scheduler/tiling.hpp"

namespace grouped_gemm {

template <class Shape, class Lanes>
class Cursor {
 public:
  GG_HOST_DEVICE Cursor(const Tiling<Shape>& tiling, const GroupSizes& sizes)
      : tiling_(tiling), sizes_(sizes), next_size_(load(Lanes::index())) {
    if (tiling.groups > Lanes::kCount)
      Lanes::prefetch(sizes.data, tiling.groups * (sizes.is_int64 ? 8 : 4));
  }

  // All lanes call this together, with indices that never fall. Past the last tile, width is 0.
  GG_HOST_DEVICE Tile seek(int index) {
    while (index >= tiles_) {
      if (scanned_ >= tiling_.tiled_groups()) return {};
      scan(index);
    }
    int lane = Lanes::last(first_tile_ <= index);
    return tiling_.tile(scanned_ - Lanes::kCount + lane, Lanes::broadcast(start_, lane),
                        Lanes::broadcast(size_, lane), index - Lanes::broadcast(first_tile_, lane));
  }

 private:
  GG_HOST_DEVICE int64_t load(int group) const {
    return group < tiling_.groups ? sizes_[group] : 0;
  }

  // Sizes are checked before any tile is made of them, so bad ones never reach an address.
  GG_HOST_DEVICE void scan(int index) {
    int group = scanned_ + Lanes::index();
    int64_t size = next_size_;
    next_size_ = load(group + Lanes::kCount);
    scanned_ += Lanes::kCount;

    Lanes::require(size >= 0 && size <= tiling_.rows);
    const int first_row = rows_, first_tile = tiles_;
    size_ = static_cast<int>(size);
    const int64_t end =
        rows_ + (int64_t{Lanes::sum(size_ >> 16)} << 16) + Lanes::sum(size_ & 0xffff);
    Lanes::require(end <= tiling_.rows);
    rows_ = static_cast<int>(end);
    if (group == tiling_.groups) size_ = tiling_.rows - rows_;
    const int count = group < tiling_.tiled_groups() ? tiling_.count(group, size_) : 0;
    tiles_ += Lanes::sum(count);

    // The running sums are far slower than the totals, and groups that are passed over need none.
    if (index >= tiles_) return;
    start_ = first_row + Lanes::inclusive_sum(size_) - size_;
    first_tile_ = first_tile + Lanes::inclusive_sum(count) - count;
  }

  const Tiling<Shape>& tiling_;
  const GroupSizes& sizes_;
  int scanned_ = 0, rows_ = 0, tiles_ = 0;     // totals over the groups scanned so far
  int start_ = 0, size_ = 0, first_tile_ = 0;  // of this lane's group
  int64_t next_size_;                          // loaded a scan ahead, to hide the latency
};

}  // namespace grouped_gemm
