#include <algorithm>

#include "grouped_gemm/grouped_mm/grouped_mm.hpp"
#include "grouped_gemm/runtime/group_place.cuh"
#include "grouped_gemm/runtime/platform.hpp"

namespace grouped_gemm::grouped_mm {
namespace {

__global__ void find_ends_kernel(const Problem problem) {
  const auto [group, start, size, rank] = place_group(problem);
  if (group < problem.groups()) static_cast<int*>(problem.scratch)[group] = start + size;
}

// A row of blocks for each of out's matrices.
__global__ void zero_gaps_kernel(const Problem problem) {
  Stack gap = problem.out.matrix(blockIdx.y);
  if (!problem.trans_a) {
    const int used = static_cast<const int*>(problem.scratch)[problem.groups() - 1];
    gap = gap.row_range(used, gap.rows - used);
  } else if (problem.group_sizes()[blockIdx.y] > 0) {
    return;
  }
  const int64_t vectors = gap.rows * gap.columns * size_of(gap.dtype) / sizeof(uint4);
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < vectors;
       i += gridDim.x * blockDim.x) {
    static_cast<uint4*>(gap.data)[i] = {};
  }
}

}  // namespace

void find_ends(const Problem& problem) {
  find_ends_kernel<<<divide_up(problem.groups(), kPlaceThreads), kPlaceThreads, 0,
                     static_cast<cudaStream_t>(problem.stream)>>>(problem);
  check(cudaGetLastError(), "finding the groups' ends");
}

void zero_gaps(const Problem& problem) {
  const dim3 grid(std::max<int>(512 / problem.out.count, 4), problem.out.count);
  zero_gaps_kernel<<<grid, 256, 0, static_cast<cudaStream_t>(problem.stream)>>>(problem);
  check(cudaGetLastError(), "zeroing the gaps");
}

}  // namespace grouped_gemm::grouped_mm
