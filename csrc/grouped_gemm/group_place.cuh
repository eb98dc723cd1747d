// Where a group lies among the others, for the back ends whose set-up has a warp for each group.
#pragma once

#include "cutlass_extensions/scheduler/warp_lanes.cuh"
#include "grouped_gemm/problem.hpp"

namespace grouped_gemm {

inline constexpr int kPlaceThreads = 256;
inline constexpr int kPlaceWarps = kPlaceThreads / WarpLanes::kCount;

struct GroupPlace {
  int start, size;
  int rank;  // among the groups by falling size
};

__device__ inline int group_of_warp() {
  return blockIdx.x * kPlaceWarps + threadIdx.x / WarpLanes::kCount;
}

// Group `problem.groups()` is the unused rows. Traps on bad sizes. Each warp reads all sizes, which
// is quadratic but needs no sort, no scratch and no second launch.
__device__ inline GroupPlace place_group(const Problem& problem, int group) {
  const GroupSizes sizes = problem.group_sizes();
  const int groups = problem.groups();
  const int64_t rows = problem.a.rows, size = group < groups ? sizes[group] : 0;
  int64_t start = 0, total = 0, rank = 0;
  bool valid = true;
  for (int other = WarpLanes::index(); other < groups; other += WarpLanes::kCount) {
    const int64_t other_size = sizes[other];
    valid &= other_size >= 0 && other_size <= rows;
    if (!valid) break;
    total += other_size;
    if (other < group) start += other_size;
    rank += other_size > size || (other_size == size && other < group);
  }
  auto sum = [](int64_t value) {
    return __shfl_sync(WarpLanes::kAll, WarpLanes::inclusive_sum(value), WarpLanes::kCount - 1);
  };
  total = sum(total);
  WarpLanes::require(valid && total <= rows);
  return {static_cast<int>(sum(start)), static_cast<int>(group < groups ? size : rows - total),
          static_cast<int>(sum(rank))};
}

}  // namespace grouped_gemm
