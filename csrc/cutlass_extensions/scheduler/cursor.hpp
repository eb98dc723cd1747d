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
      : tiling_(tiling), sizes_(sizes) {}

  // All lanes call this together, with indices that never fall. Past the last tile, width is 0.
  GG_HOST_DEVICE Tile seek(int index) {
    for (bool far = scanned_ == 0; index >= tiles_; far = true) {
      if (scanned_ >= tiling_.tiled_groups()) {
        if (sweep_ == Tiling<Shape>::kSweeps - 1) return {};
        ++sweep_, scanned_ = rows_ = 0;
      }
      while (far && tiling_.groups - scanned_ > Lanes::kCount) far = !leap(index);
      scan();
    }
    int lane = Lanes::last(first_tile_ <= index);
    return tiling_.tile(scanned_ - Lanes::kCount + lane, Lanes::broadcast(start_, lane),
                        Lanes::broadcast(size_, lane), index - Lanes::broadcast(first_tile_, lane));
  }

 private:
  static constexpr int kBatch = 4, kLongestRun = Lanes::kCount / 2;

  // Sizes are checked before any tile is made of them, so bad ones never reach an address. This
  // takes each lane's rows, and returns where they start.
  GG_HOST_DEVICE int first_row(unsigned rows) const {
    const int64_t end = rows_ + Lanes::inclusive_sum(int64_t{rows});
    Lanes::require(end <= tiling_.rows);
    return static_cast<int>(end - rows);
  }

  GG_HOST_DEVICE void scan() {
    const int group = scanned_ + Lanes::index();
    unsigned size = 0;
    const bool listed = group < (sizes_.starts ? tiling_.tiled_groups() : tiling_.groups);
    if (listed) size = sizes_.data ? sizes_.saturated(group) : sizes_.whole;
    const int given = listed && sizes_.starts ? sizes_.starts[group] : -1;
    start_ = first_row(size);
    rows_ = Lanes::broadcast(start_ + size, Lanes::kCount - 1);
    size_ = listed ? size : tiling_.rows - rows_;
    if (given >= 0) start_ = given;
    const int count = group < tiling_.tiled_groups() ? tiling_.count(size_, sweep_) : 0;
    first_tile_ = tiles_ + Lanes::inclusive_sum(count) - count;
    tiles_ = Lanes::broadcast(first_tile_ + count, Lanes::kCount - 1);
    scanned_ += Lanes::kCount;
  }

  // Each scan waits for memory, for up to a microsecond. So to go far, each lane first totals a run
  // of groups. This passes over the runs before the tile, and returns whether one holds it.
  GG_HOST_DEVICE bool leap(int index) {
    const int run = lesser(divide_up(tiling_.groups - scanned_, Lanes::kCount), kLongestRun);
    const int first = scanned_ + run * Lanes::index(), end = lesser(first + run, tiling_.groups);
    unsigned rows = 0, tiles = 0;
    for (int batch = first; batch < end; batch += kBatch) {
      unsigned sizes[kBatch];
      for (int i = 0; i < kBatch; ++i) sizes[i] = sizes_.saturated(lesser(batch + i, end - 1));
      for (int i = 0; i < kBatch; ++i) {
        const bool counts = batch + i < end;
        rows = lesser(rows + counts * sizes[i], GroupSizes::kTooMany);
        tiles += counts * tiling_.count(sizes[i], sweep_);
      }
    }
    const int start = first_row(rows), first_tile = tiles_ + Lanes::inclusive_sum(tiles) - tiles;
    const int lane = Lanes::last(first_tile <= index);
    const bool passes = first_tile + static_cast<int>(tiles) <= index;
    const bool found = !Lanes::broadcast(passes, lane);
    scanned_ = lesser(scanned_ + run * (lane + !found), tiling_.groups);
    rows_ = Lanes::broadcast(start + passes * rows, lane);
    tiles_ = Lanes::broadcast(first_tile + passes * tiles, lane);
    return found;
  }

  const Tiling<Shape>& tiling_;
  const GroupSizes& sizes_;
  int scanned_ = 0, rows_ = 0, tiles_ = 0;  // totals over the groups scanned so far
  int sweep_ = 0;
  int start_ = 0, size_ = 0, first_tile_ = 0;  // of this lane's group
};

}  // namespace grouped_gemm
