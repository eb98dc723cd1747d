// RowStore's visitor for the input gradient of an MLP's down product, after SonicMoE's algebra.
// The tile is G = grad_out @ down, not yet weighted. With s the row's weight and A =
// activation(pre):
//   grad_pre = s G activation'(pre),   scaled = s A (for down's gradient),   grad_s = sum(G A).
#pragma once

#include "cutlass_extensions/epilogue/activation.hpp"
#include "cutlass_extensions/epilogue/row_prefetch.cuh"
#include "cutlass_extensions/epilogue/row_store.cuh"

namespace grouped_gemm {

template <class Element>
class Differentiate {
 public:
  struct Params {
    CUtensorMap pre_map;  // for prefetch_rows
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
        next_(load(row)) {}

  __device__ static void prefetch(const Params& params, const Tile& tile) {
    const Gate gate = params.activation.gate;
    prefetch_rows(params.pre_map, tile, gate == Gate::kNone ? 2 : 4, [&](int box) {
      if (gate == Gate::kInterleaved) return 2 * tile.feature + box * kSlab;
      return tile.feature + box % 2 * kSlab + box / 2 * params.scaled.width;
    });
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
      const bool loads = inside(row, slab);
      loaded.pre[slab][0] = params_.pre.load_if(loads, row, pre_column(feature(slab), 0));
      if (gate() != Gate::kNone) {
        loaded.pre[slab][1] = params_.pre.load_if(loads, row, pre_column(feature(slab), 1));
      }
    }
    loaded.weight = params_.row_weights && row < end_ ? params_.row_weights[row] : 1;
    return loaded;
  }

  // Writes one vector's results, and returns its part of grad_s. Past the last feature the
  // inputs are zeros, so only the stores need a condition.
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
    params_.scaled.store_if(stores, row, feature, Vector::from<Element>(ys));
    x = Vector::from<Element>(dx);
    up = Vector::from<Element>(dup);
    if (gate() == Gate::kInterleaved) interleave(x, up);
    params_.grad_pre.store_if(stores, row, pre_column(feature, 0), x);
    if (gate() != Gate::kNone) params_.grad_pre.store_if(stores, row, pre_column(feature, 1), up);
    return sum;
  }

  const Params& params_;
  const Activation& activation_;
  int feature_, end_;
  Loaded next_;  // loaded a row ahead, to hide the latency
};

}  // namespace grouped_gemm
