// RowStore's visitor for an MLP's up product: writes the activation, and the pre-activation.
#pragma once

#include "cutlass_extensions/epilogue/activation.hpp"
#include "cutlass_extensions/epilogue/row_store.cuh"
#include "cutlass_extensions/slab_map.hpp"

namespace grouped_gemm {

template <class Element>
class Activate {
 public:
  struct Params {
    Activation activation;
    SlabMap slabs;  // paired as (gate, up) if those are the halves of a row
    Rows pre, out;
    const float* row_weights;  // scale `out`, unless null
  };

  __device__ Activate(const Params& params, const Activation& activation, const Tile& tile, int row,
                      int end)
      : params_(params),
        activation_(activation),
        tile_(tile),
        end_(end),
        next_weight_(load_weight(row)) {}

  __device__ static void prefetch(const Params&, const Tile&) {}

  __device__ __forceinline__ void operator()(int row, const Vector (&pre)[2]) {
    if (row >= end_) return;
    const float weight = next_weight_;
    next_weight_ = load_weight(row + kRowsAtOnce);
    const Gate gate = activation_.gate;
    const bool paired = activation_.paired();
    const int lane = kVector * row_lane(), paired_column = tile_.feature / 2 + lane;
    int columns[2];
    bool inside[2];
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      columns[slab] = params_.slabs.feature(tile_, slab) + lane;
      inside[slab] = paired ? paired_column < params_.out.width : columns[slab] < params_.pre.width;
      params_.pre.store_if(inside[slab], row, columns[slab], pre[slab]);
    }

    Vector x = pre[0], up = pre[1];
    if (gate == Gate::kInterleaved) deinterleave(x, up);
    const Vector y = activate(x, up, weight);
    const Rows& out = params_.out;
    if (paired) {
      out.store_if(inside[0], row, paired_column, y);
    } else if (gate == Gate::kInterleaved) {
      auto half = [&](int slab) {
        return reinterpret_cast<uint2*>(out.at(row, columns[slab] / 2));
      };
      if (inside[0]) *half(0) = {y.words[0], y.words[1]};
      if (inside[1]) *half(1) = {y.words[2], y.words[3]};
    } else {
      const Vector second = activate(up, up, weight);
      out.store_if(inside[0], row, columns[0], y);
      out.store_if(inside[1], row, columns[1], second);
    }
  }

 private:
  __device__ float load_weight(int row) const {
    return params_.row_weights && row < end_ ? params_.row_weights[row] : 1;
  }

  __device__ __forceinline__ Vector activate(const Vector& x, const Vector& up,
                                             float weight) const {
    Floats xs, ups, ys, unused[2];
    x.to<Element>(xs);
    up.to<Element>(ups);
    activation_.apply(xs, ups, ys, unused[0], unused[1]);
#pragma unroll
    for (float& y : ys) y *= weight;
    return Vector::from<Element>(ys);
  }

  const Params& params_;
  const Activation& activation_;
  const Tile& tile_;
  int end_;
  float next_weight_;  // loaded a row ahead, to hide the latency
};

}  // namespace grouped_gemm
