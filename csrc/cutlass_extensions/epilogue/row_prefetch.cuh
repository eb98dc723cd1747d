// Starts what an epilogue will read on its way to L2. It is called once the tile's product has
// ended. Any earlier, the product's operands would evict the rows again.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "cutlass_extensions/kernel/config.hpp"
#include "cutlass_extensions/window.hpp"

namespace grouped_gemm {

// The tile's rows of up to four boxes, each 64 wide from column(box). The map is ragged, with boxes
// as high as the widest tile.
template <class F>
__device__ void prefetch_rows(const CUtensorMap& map, const Tile& tile, int boxes, F column) {
  const int box = threadIdx.x % kWarpgroupThreads / 32;
  if (threadIdx.x % 32 == 0 && box < boxes) {
    const Window at = Window::ragged(tile);
    cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&map, column(box), at.row + tile.column, at.z, at.w);
  }
  __syncwarp();
}

}  // namespace grouped_gemm
