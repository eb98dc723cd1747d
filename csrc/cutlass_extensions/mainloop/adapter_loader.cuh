// Loads a low-rank adapter as one more stage of a tile, after the product's own depth: its second
// factor as the features, and as the columns the rows that its first factor gave. Both have 16
// bits, and TMA fills them up with zeros to a line's depth.
#pragma once

#include "cutlass_extensions/mainloop/pipeline.cuh"
#include "cutlass_extensions/mainloop/plain_features.cuh"

namespace grouped_gemm {

template <class Config>
struct AdapterLoader {
  static constexpr int kBoxRows = Config::kWidthStep / Config::kClusterSize;

  struct Params {
    typename PlainFeatures<Config>::Params factor;
    CUtensorMap projected;
    int after = INT_MAX;  // the product's own depth, if there is an adapter
  };

  __device__ static void load(const Params& params, const Pipeline<Config>& pipeline,
                              const Part& tile) {
    constexpr uint16_t kEveryBlock = (1 << Config::kClusterSize) - 1;
    pipeline.acquire();
    uint64_t* barrier = pipeline.expect(tile.slabs * kSlabBytes + tile.width * kLineBytes);
    const auto stage = pipeline.stage();
    PlainFeatures<Config>::load(params.factor, barrier, stage.features, tile, 0);
    const Window at = Window::ragged(tile);
#pragma unroll 1
    for (int line = cute::block_rank_in_cluster() * kBoxRows; line < tile.width;
         line += Config::kWidthStep) {
      cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&params.projected, barrier, kEveryBlock, kCacheHint,
                                             stage.columns + line * kLineBytes, 0,
                                             at.row + tile.column + line, at.z, at.w);
    }
  }
};

}  // namespace grouped_gemm
