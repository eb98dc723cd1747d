// Launches a persistent kernel: as many clusters as fit on the device, or as there can be tiles.
#pragma once

#include "grouped_gemm/runtime/problem.hpp"

namespace grouped_gemm {

struct PersistentKernel {
  const void* function;  // of one parameter
  unsigned cluster_size, threads, shared_bytes;
  int waves = 1;  // launches that many times what fits
};

void launch_persistent(const PersistentKernel& kernel, const void* params, long long most_tiles,
                       const Problem& problem);

}  // namespace grouped_gemm
