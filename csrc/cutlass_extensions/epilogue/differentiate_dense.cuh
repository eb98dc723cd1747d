// RowStore's visitor for the input gradient G of a dense MLP's down product, with no gate. It
// writes grad_pre = G activation'(pre), and parts of that one's column sums: the up bias's
// gradient.
#pragma once

#include "cutlass_extensions/epilogue/activation.hpp"
#include "cutlass_extensions/epilogue/row_prefetch.cuh"
#include "cutlass_extensions/epilogue/row_store.cuh"

namespace grouped_gemm {

template <class Element>
class DifferentiateDense {
  using Config = KernelConfig<Element, Element, Product::kWeightsKN>;

 public:
  struct Params {
    CUtensorMap pre_map;  // for prefetch_rows
    Activation activation;
    Rows pre, grad_pre;
    float* partial_sums;  // a row from each warp of each tile: [4 ceil(rows / 192), I]
  };

  __device__ DifferentiateDense(const Params& params, const Activation& activation,
                                const Tile& tile, int row, int end)
      : params_(params),
        activation_{activation.function, Gate::kNone, activation.alpha, INFINITY, 0},
        tile_(tile),
        end_(end),
        ahead_{load(row), load(row + kRowsAtOnce)} {
    prefetch_rows(params.pre_map, tile, 2, [&](int box) { return tile.feature + box * kSlab; });
  }

  __device__ __forceinline__ void operator()(int row, int turn, const Vector (&grad)[2]) {
    const Loaded now = ahead_[turn];
    ahead_[turn] = load(row + Staging::kRows);
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      Floats grads, xs, dx, unused[2];
      grad[slab].to<Element>(grads);
      now.pre[slab].template to<Element>(xs);
      activation_.apply(xs, xs, unused[0], dx, unused[1]);
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        dx[i] *= grads[i];  // which are zeros past the last row
        sums_[slab][i] += dx[i];
      }
      params_.grad_pre.store_if(inside(row, slab), row, feature(slab), Vector::from<Element>(dx));
    }
  }

  // After the last row, each warp writes its sums.
  __device__ __forceinline__ ~DifferentiateDense() {
    const int warp = threadIdx.x % kWarpgroupThreads / 32;
    const int64_t part = Tiling<Config>::column_tile(tile_) * kWarpgroupWarps + warp;
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      Floats& sums = sums_[slab];
#pragma unroll
      for (float& sum : sums) {
        sum += __shfl_xor_sync(~0u, sum, kRowLanes);
        sum += __shfl_xor_sync(~0u, sum, 2 * kRowLanes);
      }
      if (threadIdx.x % 32 >= kRowLanes || feature(slab) >= params_.pre.width) continue;
      auto* to = reinterpret_cast<float4*>(params_.partial_sums + part * params_.pre.width +
                                           feature(slab));
      to[0] = {sums[0], sums[1], sums[2], sums[3]};
      to[1] = {sums[4], sums[5], sums[6], sums[7]};
    }
  }

 private:
  struct Loaded {
    Vector pre[2];
  };

  __device__ int feature(int slab) const {
    return tile_.feature + slab * kSlab + kVector * row_lane();
  }
  __device__ bool inside(int row, int slab) const {
    return row < end_ && feature(slab) < params_.pre.width;
  }

  __device__ __forceinline__ Loaded load(int row) const {
    return {params_.pre.load_if(inside(row, 0), row, feature(0)),
            params_.pre.load_if(inside(row, 1), row, feature(1))};
  }

  const Params& params_;
  const Activation activation_;
  const Tile& tile_;
  int end_;
  Loaded ahead_[kRowTurns];
  Floats sums_[2] = {};
};

}  // namespace grouped_gemm
