// The grouped GEMM over quantised weights for sm_80 and newer, with the tokens on the MMA's N.
//
// With few tokens the unpacking sets the pace, and not the MMAs. So the blocks are small and
// several share an SM, all of whose warps unpack at once.
#pragma once

#include "cutlass_extensions/overlap.cuh"
#include "cutlass_extensions/quantized/warp_epilogue.cuh"
#include "cutlass_extensions/scheduler/cursor.hpp"
#include "cutlass_extensions/scheduler/warp_lanes.cuh"

namespace grouped_gemm {

template <class Element>
struct WarpParams {
  QuantizedWeights weights;
  Tokens tokens;
  Tiling<WarpPlan> tiling;
  GroupSizes sizes;
  typename WarpEpilogue<Element>::Params epilogue;
};

template <class Element, Format format, bool Narrow, int Width, int Step>
__device__ __forceinline__ void sum_tile(const WarpParams<Element>& params, const Tile& tile,
                                         const WarpTile& part, char* shared) {
  if constexpr (Width > Step) {
    if (tile.width <= Width - Step) {
      return sum_tile<Element, format, Narrow, Width - Step, Step>(params, tile, part, shared);
    }
  }
  WarpSums<Width> sums;
  if (tile.depth > 0) {
    WarpMainloop<Element, format, Narrow, Width>(params.weights, params.tokens, params.tiling.shape,
                                                 tile, part, shared)
        .multiply(sums);
  }
  __syncthreads();
  WarpEpilogue<Element>::stage(sums, tile, shared);
}

template <class Element, Format format, bool Narrow>
__global__ void __launch_bounds__(32 * WarpPlan::kWarps, WarpPlan::resident_blocks(Narrow))
    quantized_grouped_gemm(const __grid_constant__ WarpParams<Element> params) {
  extern __shared__ __align__(1024) char shared[];
  constexpr int kWidest = Narrow ? WarpPlan::kNarrowTile : WarpPlan::kWidestTile;
  using Epilogue = WarpEpilogue<Element>;
  follow_earlier_kernels();
  const WarpPlan& plan = params.tiling.shape;
  Cursor<WarpPlan, WarpLanes> cursor(params.tiling, params.sizes);
  for (int index = blockIdx.x;; index += gridDim.x) {
    const Tile tile = cursor.seek(index);
    if (tile.width == 0) return;
    const WarpTile part = Epilogue::part(params.epilogue, params.weights, plan, tile);
    sum_tile<Element, format, Narrow, kWidest, kWidest / 4>(params, tile, part, shared);
    __syncthreads();
    Epilogue::store(params.epilogue, params.weights, plan, tile, part, shared);
    __syncthreads();
  }
}

}  // namespace grouped_gemm
