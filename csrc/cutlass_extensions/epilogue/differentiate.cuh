// RowStore's visitor for the input gradient of an MLP's down product, after SonicMoE's algebra.
// The tile is G = grad_out @ down, not yet weighted. With s the row's weight and A =
// activation(pre):
//   grad_pre = s G activation'(pre),   scaled = s A (for down's gradient),   grad_s = sum(G A).
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "cutlass_extensions/epilogue/activation.hpp"
#include "cutlass_extensions/epilogue/row_store.cuh"
#include "cutlass_extensions/window.hpp"

namespace grouped_gemm {

template <class Element>
class Differentiate {
 public:
  struct Params {
    CUtensorMap pre_map;  // ragged, with boxes as high as the widest tile
    Activation activation;
    Rows pre, grad_pre, scaled;
    const float* row_weights;  // or null, for ones
    // grad_s spans tiles, so each block writes its part: [ceil(I / 128), rows].
    float* partial_sums;
    int64_t rows;
  };

  __device__ Differentiate(const Params& params, const Activation& activation, const Tile& tile,
                           int row, int end)
      : params_(params),
        activation_(activation),
        feature_(tile.feature),
        end_(end),
        next_(load(row)) {
    // The rest of the tile's pre-activation starts towards L2, one box from each warp.
    const int warp = threadIdx.x % kWarpgroupThreads / 32, part = warp / 2;
    const int feature = feature_ + warp % 2 * kSlab;
    if (threadIdx.x % 32 == 0 && (part == 0 || gate() != Gate::kNone)) {
      const Window at = Window::ragged(tile);
      const int column =
          gate() == Gate::kInterleaved ? 2 * feature + part * kSlab : pre_column(feature, part);
      cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&params.pre_map, column, at.row + tile.column, at.z,
                                             at.w);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void operator()(int row, const Vector (&grad)[2]) {
    const Loaded now = next_;
    next_ = load(row + kRowsAtOnce);
    float sum = 0;
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      sum += finish(row, slab, grad[slab], now.pre[slab], now.weight);
    }
#pragma unroll
    for (int distance = 1; distance < kRowLanes; distance *= 2) {
      sum += __shfl_xor_sync(~0u, sum, distance);
    }
    if (row_lane() == 0 && inside(row, 0)) {
      params_.partial_sums[feature_ / (2 * kSlab) * params_.rows + row] = sum;
    }
  }

 private:
  struct Loaded {
    Vector pre[2][2];  // for each slab, the gate and up, or 16 interleaved values
    float weight;
  };

  __device__ Gate gate() const { return activation_.gate; }
  __device__ int feature(int slab) const { return feature_ + slab * kSlab + kVector * row_lane(); }
  __device__ bool inside(int row, int slab) const {
    return row < end_ && feature(slab) < params_.scaled.width;
  }

  __device__ int pre_column(int feature, int part) const {
    if (gate() == Gate::kInterleaved) return 2 * feature + part * kVector;
    return feature + (part != (params_.activation.gate == Gate::kUpFirst)) * params_.scaled.width;
  }

  __device__ __forceinline__ Loaded load(int row) const {
    Loaded loaded = {};
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      if (!inside(row, slab)) continue;
      loaded.pre[slab][0] = params_.pre.at(row, pre_column(feature(slab), 0));
      if (gate() != Gate::kNone) {
        loaded.pre[slab][1] = params_.pre.at(row, pre_column(feature(slab), 1));
      }
    }
    loaded.weight = params_.row_weights && row < end_ ? params_.row_weights[row] : 1;
    return loaded;
  }

  // Writes one vector's results, and returns its part of grad_s. Past the last feature the
  // inputs are zeros, so only the stores need a branch.
  __device__ __forceinline__ float finish(int row, int slab, const Vector& grad,
                                          const Vector (&pre)[2], float weight) const {
    Vector x = pre[0], up = pre[1];
    if (gate() == Gate::kInterleaved) deinterleave(x, up);
    Floats grads, xs, ups, ys, dx, dup;
    grad.to<Element>(grads);
    x.to<Element>(xs);
    up.to<Element>(ups);
    activation_.apply(xs, ups, ys, dx, dup);

    float sum = 0;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      sum += grads[i] * ys[i];
      ys[i] *= weight;
      dx[i] *= weight * grads[i];
      dup[i] *= weight * grads[i];
    }
    const int feature = this->feature(slab);
    const bool stores = inside(row, slab);
    if (stores && params_.scaled.data) params_.scaled.at(row, feature) = Vector::from<Element>(ys);
    if (stores && params_.grad_pre.data) {
      x = Vector::from<Element>(dx);
      up = Vector::from<Element>(dup);
      if (gate() == Gate::kInterleaved) interleave(x, up);
      params_.grad_pre.at(row, pre_column(feature, 0)) = x;
      if (gate() != Gate::kNone) params_.grad_pre.at(row, pre_column(feature, 1)) = up;
    }
    return sum;
  }

  const Params& params_;
  const Activation& activation_;
  int feature_, end_;
  Loaded next_;  // loaded a row ahead, to hide the latency
};

}  // namespace grouped_gemm
