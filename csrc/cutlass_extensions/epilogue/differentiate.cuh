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
        feature_(tile.feature + kVector * row_lane()),
        end_(end),
        sums_(params.partial_sums + tile.feature / (2 * kSlab) * params.rows) {
    const int width = params.scaled.width;
    prefetch_rows(params.pre_map, tile, gate() == Gate::kNone ? 2 : 4, [&](int box) {
      if (gate() == Gate::kInterleaved) return 2 * tile.feature + box * kSlab;
      return tile.feature + box % 2 * kSlab + box / 2 * width;
    });
#pragma unroll
    for (int turn = 0; turn < kRowTurns; ++turn) load(row + turn * kRowsAtOnce, ahead_[turn]);
  }

  __device__ __forceinline__ void operator()(int row, int turn, const Vector (&grad)[2]) {
    Loaded& loaded = ahead_[turn];
    const float weight = loaded.weight;
    Floats xs[2], ups[2];
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      Vector x = loaded.pre[slab][0], up = loaded.pre[slab][1];
      if (gate() == Gate::kInterleaved) deinterleave(x, up);
      x.to<Element>(xs[slab]);
      up.to<Element>(ups[slab]);
    }
    load(row + Staging::kRows, loaded);  // before the stores, which no load may pass
    float sum = 0;
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      sum += finish(row, slab, grad[slab], xs[slab], ups[slab], weight);
    }
#pragma unroll
    for (int distance = 1; distance < kRowLanes; distance *= 2) {
      sum += __shfl_xor_sync(~0u, sum, distance);
    }
    if (row_lane() == 0 && inside(row, 0)) sums_[row] = sum;
  }

 private:
  struct Loaded {
    Vector pre[2][2] = {};  // for each slab, the gate and up, or 16 interleaved values
    float weight = 1;
  };

  __device__ Gate gate() const { return activation_.gate; }
  __device__ bool inside(int row, int slab) const {
    return row < end_ && feature_ + slab * kSlab < params_.scaled.width;
  }

  // Of one of this thread's vectors, in a matrix of pre's shape.
  __device__ __forceinline__ uint16_t* place(const Rows& matrix, int row, int slab,
                                             int part) const {
    if (gate() == Gate::kInterleaved) {
      return matrix.at(row, 2 * feature_) + 2 * slab * kSlab + part * kVector;
    }
    const bool is_second = part != (params_.activation.gate == Gate::kUpFirst);
    return matrix.at(row, feature_ + is_second * params_.scaled.width) + slab * kSlab;
  }

  __device__ __forceinline__ void load(int row, Loaded& loaded) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int slab = i / 2, part = i % 2;
      load_if(inside(row, slab) && (part == 0 || gate() != Gate::kNone),
              place(params_.pre, row, slab, part), loaded.pre[slab][part]);
    }
    if (params_.row_weights && row < end_) loaded.weight = params_.row_weights[row];
  }

  // Writes one vector's results, and returns its part of grad_s. Past the last feature the
  // inputs are zeros, so only the stores need a condition.
  __device__ __forceinline__ float finish(int row, int slab, const Vector& grad, const Floats& xs,
                                          const Floats& ups, float weight) const {
    Floats grads, ys, dx, dup;
    grad.to<Element>(grads);
    activation_.apply(xs, ups, ys, dx, dup);

    float sum = 0;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      sum += grads[i] * ys[i];
      ys[i] *= weight;
      dx[i] *= weight * grads[i];
      dup[i] *= weight * grads[i];
    }
    const bool stores = inside(row, slab);
    store_if(stores && params_.scaled.data, params_.scaled.at(row, feature_) + slab * kSlab,
             Vector::from<Element>(ys));
    Vector x = Vector::from<Element>(dx), up = Vector::from<Element>(dup);
    if (gate() == Gate::kInterleaved) interleave(x, up);
    store_if(stores, place(params_.grad_pre, row, slab, 0), x);
    store_if(stores && gate() != Gate::kNone, place(params_.grad_pre, row, slab, 1), up);
    return sum;
  }

  const Params& params_;
  const Activation& activation_;
  int feature_, end_;
  float* sums_;
  Loaded ahead_[kRowTurns];
};

}  // namespace grouped_gemm
