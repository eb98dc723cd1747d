// TmaLoader's features when they have the tokens' type, and wgmma reads them where they land.
#pragma once

#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cutlass_extensions/slab_map.hpp"
#include "cutlass_extensions/window.hpp"

namespace grouped_gemm {

inline constexpr auto kCacheHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);

__device__ inline void load_box(const CUtensorMap& map, uint64_t* barrier, void* to, int x, int y,
                                int z, int w) {
  cute::SM90_TMA_LOAD_4D::copy(&map, barrier, kCacheHint, to, x, y, z, w);
}

// In place of a barrier: the box goes only as far as L2.
struct IntoL2 {};
__device__ inline void load_box(const CUtensorMap& map, IntoL2, void*, int x, int y, int z, int w) {
  cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&map, x, y, z, w);
}

template <class Config>
struct PlainFeatures {
  struct Params {
    CUtensorMap map;
    SlabMap slabs;
  };

  __device__ static int slab_bytes(const Params&) { return kSlabBytes; }

  template <class Barrier>
  __device__ static void load(const Params& params, Barrier barrier, char* to, const Part& tile,
                              int k) {
    const Window at =
        Config::kRagged == Ragged::kRows ? Window::stacked(tile) : Window::ragged(tile);
#pragma unroll
    for (int slab = 0; slab < Config::kSlabs; ++slab) {
      if (slab == tile.slabs) break;
      const int feature = params.slabs.feature(tile, slab);
      const int x = Config::kDepthMajorFeatures ? k : feature;
      const int y = Config::kDepthMajorFeatures ? feature : k;
      load_box(params.map, barrier, to + slab * kSlabBytes, x, at.row + y, at.z, at.w);
    }
  }
};

}  // namespace grouped_gemm
