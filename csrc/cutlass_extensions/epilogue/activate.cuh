// RowStore's visitor for an MLP's up product: writes the activation, and the pre-activation.
#pragma once

#include "cutlass_extensions/epilogue/activation.hpp"
#include "cutlass_extensions/epilogue/ending.hpp"
#include "cutlass_extensions/epilogue/row_store.cuh"
#include "cutlass_extensions/slab_map.hpp"

namespace grouped_gemm {

struct ActivateParams {
  Activation activation;
  SlabMap slabs;  // paired as (gate, up) if those are the halves of a row
  Rows pre, out;
  const float* row_weights;  // scale `out`, unless null
  // Only a visitor that Ends heeds these.
  Ending ending;
  bool skips_activation;
};

template <class Element, bool Ends = false>
class Activate {
 public:
  using Params = ActivateParams;

  __device__ Activate(const Params& params, const Activation& activation, const Tile& tile, int row,
                      int end)
      : params_(params),
        activation_(activation),
        tile_(tile),
        end_(end),
        weights_{load_weight(row), load_weight(row + kRowsAtOnce)} {}

  __device__ __forceinline__ void operator()(int row, int turn, const Vector (&pre)[2]) {
    const float weight = weights_[turn];
    weights_[turn] = load_weight(row + Staging::kRows);
    const Gate gate = activation_.gate;
    const bool paired = activation_.paired();
    const int lane = kVector * row_lane(), paired_column = tile_.feature / 2 + lane;
    int columns[2];
    bool inside[2];
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      columns[slab] = params_.slabs.feature(tile_, slab) + lane;
      inside[slab] = row < end_ && (paired ? paired_column < params_.out.width
                                           : columns[slab] < params_.pre.width);
      params_.pre.store_if(inside[slab], row, columns[slab], pre[slab]);
    }

    Vector x = pre[0], up = pre[1];
    if (Ends && params_.ending.bias) {
      const Rows bias{static_cast<uint16_t*>(params_.ending.bias), params_.pre.width};
      x = sum(x, bias.load_if(inside[0], row, columns[0]));
      up = sum(up, bias.load_if(inside[1], row, columns[1]));
    }
    if (gate == Gate::kInterleaved) deinterleave(x, up);
    const Vector y = activate(x, up, weight);
    const Rows& out = params_.out;
    const Rows residual{static_cast<uint16_t*>(params_.ending.residual), out.width};
    const bool ends = Ends && (residual.data || params_.ending.relu);
    auto store = [&](int slab, int column, Vector y) {
      if (ends) y = end(y, residual.load_if(inside[slab] && residual.data, row, column));
      out.store_if(inside[slab], row, column, y);
    };
    if (paired) {
      store(0, paired_column, y);
    } else if (gate == Gate::kInterleaved) {
      auto half = [&](const Rows& rows, int slab) {
        return reinterpret_cast<uint2*>(rows.at(row, columns[slab] / 2));
      };
      auto read = [&](int slab) {
        return inside[slab] && residual.data ? *half(residual, slab) : uint2{};
      };
      Vector result = y;
      if (ends) {
        const uint2 low = read(0), high = read(1);
        result = end(y, {low.x, low.y, high.x, high.y});
      }
      if (inside[0]) *half(out, 0) = {result.words[0], result.words[1]};
      if (inside[1]) *half(out, 1) = {result.words[2], result.words[3]};
    } else {
      const Vector second = activate(up, up, weight);
      store(0, columns[0], y);
      store(1, columns[1], second);
    }
  }

 private:
  __device__ float load_weight(int row) const {
    return params_.row_weights && row < end_ ? params_.row_weights[row] : 1;
  }

  __device__ __forceinline__ Vector activate(const Vector& x, const Vector& up,
                                             float weight) const {
    if (Ends && params_.skips_activation) return x;
    Floats xs, ups, ys, unused[2];
    x.to<Element>(xs);
    up.to<Element>(ups);
    activation_.apply(xs, ups, ys, unused[0], unused[1]);
#pragma unroll
    for (float& y : ys) y *= weight;
    return Vector::from<Element>(ys);
  }

  template <class F>
  __device__ __forceinline__ static Vector combine(const Vector& a, const Vector& b, F f) {
    Floats as, bs;
    a.to<Element>(as);
    b.to<Element>(bs);
#pragma unroll
    for (int i = 0; i < kVector; ++i) as[i] = f(as[i], bs[i]);
    return Vector::from<Element>(as);
  }

  __device__ __forceinline__ static Vector sum(const Vector& a, const Vector& b) {
    return combine(a, b, [](float x, float y) { return x + y; });
  }

  __device__ __forceinline__ Vector end(const Vector& y, const Vector& residual) const {
    return combine(y, residual, [&](float y, float r) { return params_.ending.apply(y, r); });
  }

  const Params& params_;
  const Activation& activation_;
  const Tile& tile_;
  int end_;
  float weights_[kRowTurns];  // loaded ahead, to hide the latency
};

}  // namespace grouped_gemm
