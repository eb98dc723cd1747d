// Loads operands by TMA. The blocks of a cluster have their own features and the same
// columns: each loads a share of those and multicasts it.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cutlass_extensions/mainloop/pipeline.cuh"
#include "cutlass_extensions/mainloop/plain_features.cuh"
#include "cutlass_extensions/window.hpp"

namespace grouped_gemm {

template <class Config, class Features>
struct TmaLoader {
  static constexpr bool kRaggedRows = Config::kRagged == Ragged::kRows;
  static constexpr bool kLoadsFeatures = Config::kGathered != Operand::kFeatures;
  static constexpr bool kLoadsColumns = Config::kGathered != Operand::kColumns;
  // A box's height is fixed in its map, so depth-major columns need a map for each width.
  static constexpr int kColumnMaps =
      kRaggedRows && kLoadsColumns ? Config::kMaxWidth / Config::kWidthStep : 1;

  // The height of a box of columns, in lines. The blocks share a stage's slabs, or else its one.
  GG_HOST_DEVICE static int column_box(const Config& shape, int map) {
    const int height = kRaggedRows ? (map + 1) * Config::kWidthStep : Config::kLineDepth;
    return shape.lines() > 1 ? height : height / Config::kClusterSize;
  }
  static_assert(Config::kWidthStep / Config::kClusterSize % 8 == 0,
                "a block's share starts where the swizzle repeats");

  struct Params {
    typename Features::Params features;
    CUtensorMap columns[kColumnMaps];
  };

  // Fills the pipeline's current stage with the tile's operands from depth `k`, less a gathered
  // one. One thread calls it.
  __device__ static void load(const Params& params, const Pipeline<Config>& pipeline, Part tile,
                              int k) {
    if constexpr (Config::kSplits) k += Features::split(params.features, tile);
    const int bytes = kLoadsFeatures * tile.slabs * Features::slab_bytes(params.features);
    const Config& shape = pipeline.shape;
    pipeline.acquire();
    uint64_t* barrier =
        pipeline.expect(bytes + kLoadsColumns * tile.width * kLineBytes * shape.lines());
    const auto stage = pipeline.stage();
    if constexpr (kLoadsFeatures) Features::load(params.features, barrier, stage.features, tile, k);
    if constexpr (kLoadsColumns) load_columns(params, shape, barrier, stage.columns, tile, k);
  }

  __device__ static void prefetch(const Params& params, Part tile, int k) {
    if constexpr (Config::kSplits) k += Features::split(params.features, tile);
    if constexpr (kLoadsFeatures) Features::load(params.features, IntoL2{}, nullptr, tile, k);
  }

 private:
  __device__ static void load_columns(const Params& params, const Config& shape, uint64_t* barrier,
                                      char* to, const Tile& tile, int k) {
    constexpr uint16_t kEveryBlock = (1 << Config::kClusterSize) - 1;
    const Window at = Window::ragged(tile);
    const int map = kRaggedRows ? tile.width / Config::kWidthStep - 1 : 0;
    const int rank = cute::block_rank_in_cluster();
    const int line = shape.lines() > 1 ? 0 : rank * column_box(shape, map);
    auto copy = [&](char* box, int x, int y) {
      cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&params.columns[map], barrier, kEveryBlock, kCacheHint,
                                             box + line * kLineBytes, x, at.row + y + line, at.z,
                                             at.w);
    };
    if constexpr (kRaggedRows) {
#pragma unroll 1
      for (int slab = rank & shape.lines() - 1; slab < shape.lines();
           slab += Config::kClusterSize) {
        copy(to + slab * shape.max_width() * kLineBytes, k + slab * Config::kLineDepth,
             tile.column);
      }
    } else {
#pragma unroll
      for (int i = 0; i < Config::kMaxWidth; i += kSlab) {
        if (i < tile.width) copy(to + i * kLineBytes, tile.column + i, k);
      }
    }
  }
};

}  // namespace grouped_gemm
