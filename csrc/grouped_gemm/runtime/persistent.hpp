// Launches a persistent kernel: as many clusters as fit on the device, or as there can be tiles.
#pragma once

#include "grouped_gemm/runtime/problem.hpp"

namespace grouped_gemm {

struct PersistentKernel {
  const void* function;  // of one parameter
  unsigned cluster_size, threads, shared_bytes;
  int waves = 1;          // launches that many times what fits
  bool overlaps = false;  // it calls follow_earlier_kernels
};

void launch_persistent(const PersistentKernel& kernel, const void* params, long long most_tiles,
                       const Problem& problem);

// Launches a kernel that calls follow_earlier_kernels.
void launch_overlapping(const void* function, unsigned blocks, unsigned threads,
                        size_t shared_bytes, void** arguments, const Queue& queue);

}  // namespace grouped_gemm
