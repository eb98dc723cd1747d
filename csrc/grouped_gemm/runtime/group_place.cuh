// Where a group lies among the others, for the back ends whose set-up has a thread for each group.
#pragma once

#include <cstdio>
#include <cub/block/block_scan.cuh>

#include "grouped_gemm/runtime/problem.hpp"

namespace grouped_gemm {

inline constexpr int kPlaceThreads = 256;

struct GroupPlace {
  int group, start, size;
  int rank;  // the group's index, were each block's groups sorted by falling size
};

// Called by whole blocks. The gaps follow the groups. Traps on bad sizes. Each block totals all
// sizes by itself, which needs no scratch and no second launch.
__device__ inline GroupPlace place_group(const Problem& problem) {
  using Scan = cub::BlockScan<int64_t, kPlaceThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scans[3];
  __shared__ int block_sizes[kPlaceThreads];
  const GroupSizes sizes = problem.group_sizes();
  const int groups = problem.groups(), first = blockIdx.x * kPlaceThreads;
  const int group = first + threadIdx.x;

  int64_t earlier = 0, all = 0;
#pragma unroll 8
  for (int other = threadIdx.x; other < groups; other += kPlaceThreads) {
    const unsigned other_size = sizes.saturated(other);
    all += other_size;
    earlier += other < first ? other_size : 0;
  }
  const int size = group < groups ? sizes.saturated(group) : 0;
  block_sizes[threadIdx.x] = size;
  int64_t unused, total, block_start, start;
  Scan(scans[0]).ExclusiveSum(all, unused, total);
  Scan(scans[1]).ExclusiveSum(earlier, unused, block_start);
  Scan(scans[2]).ExclusiveSum(int64_t{size}, start);
  if (total > problem.a.rows && threadIdx.x == 0) {
    printf("grouped_gemm: batch_sizes has a negative size, or sums to more than the %d rows\n",
           static_cast<int>(problem.a.rows));
    __trap();
  }
  __syncthreads();

  int rank = first;
  for (int other = 0; other < lesser(kPlaceThreads, groups - first); ++other) {
    rank += block_sizes[other] > size || (block_sizes[other] == size && first + other < group);
  }
  if (sizes.starts && group < groups + problem.gaps()) {
    return {group, sizes.starts[group], static_cast<int>(sizes[group]), rank};
  }
  return {group, static_cast<int>(block_start + start),
          static_cast<int>(group < groups ? size : problem.a.rows - total), rank};
}

}  // namespace grouped_gemm
