// Finishes a tile of the warp-level kernel. The sums go through shared memory, where the warps that
// split the depth are added in a fixed order. Then a lane takes one feature, and a warp one row.
#pragma once

#include "cutlass_extensions/epilogue/activation.hpp"
#include "cutlass_extensions/epilogue/ending.hpp"
#include "cutlass_extensions/quantized/warp_mainloop.cuh"

namespace grouped_gemm {

template <class Element>
struct WarpEpilogue {
  // The outputs are contiguous.
  struct Params {
    const Element* bias;  // [groups, N], or null
    int64_t bias_row_stride, bias_column_stride;
    bool activates;
    Activation activation;
    Element* pre;              // or null
    const float* row_weights;  // scale an activation's result, unless null
    void* out;
    bool out_is_float;  // never with an activation
    Ending ending;
  };

  // A gate's halves meet in one warp, as its two strips.
  __device__ static WarpTile part(const Params& params, const QuantizedWeights& weights,
                                  const WarpPlan& plan, const Tile& tile) {
    const int warp = threadIdx.x / 32;
    const int pair = tile.feature / WarpPlan::kWarpFeatures + (warp >> plan.split_shift);
    WarpTile part{warp & (plan.splits() - 1), {2 * pair, 2 * pair + 1}};
    if (params.activates && params.activation.paired()) {
      const int half = weights.strips / 2, first = pair < half ? pair : weights.strips;
      const bool up_first = params.activation.gate == Gate::kUpFirst;
      part.strips[0] = first + (up_first ? half : 0);
      part.strips[1] = first + (up_first ? 0 : half);
    }
    return part;
  }

  template <int Width>
  __device__ __forceinline__ static void stage(const WarpSums<Width>& sums, const Tile& tile,
                                               char* shared) {
    const int lane = threadIdx.x % 32;
    float* own = lines(shared, tile, threadIdx.x / 32) + lane % 4 * 2 * kLine + lane / 4;
#pragma unroll
    for (int j = 0; j < Width / 8; ++j) {
      if (8 * j >= tile.width) break;
#pragma unroll
      for (int i = 0; i < 4 * WarpPlan::kStrips; ++i) {
        own[(8 * j + i % 2) * kLine + i / 2 * 8] = sums.values[i / 4][j][i % 4];
      }
    }
  }

  // The warps that split the depth now share the rows.
  __device__ static void store(const Params& params, const QuantizedWeights& weights,
                               const WarpPlan& plan, const Tile& tile, const WarpTile& part,
                               char* shared) {
    const int lane = threadIdx.x % 32, n = weights.features;
    const int feature = (lane < kStrip ? part.strips[0] : part.strips[1]) * kStrip + lane % kStrip;
    const bool inside = feature < n;
    float bias = 0;
    if (params.bias && inside && tile.group < weights.matrices) {
      bias = params.bias[tile.group * params.bias_row_stride + feature * params.bias_column_stride];
    }
    const float* sums = lines(shared, tile, threadIdx.x / 32 - part.split) + lane;
    const int columns = lesser(tile.width, tile.size - tile.column);

    auto each_row = [&](auto finish) {
#pragma unroll 4
      for (int column = part.split; column < columns; column += plan.splits()) {
        float sum = sums[column * kLine];
#pragma unroll
        for (int split = 1; split < WarpPlan::kWarps; ++split) {
          if (split < plan.splits()) sum += sums[(split * tile.width + column) * kLine];
        }
        const int64_t row = tile.start + tile.column + column;
        finish(row, sum + bias + read(params.ending.bias, inside, row * n + feature));
      }
    };
    auto write = [&](int64_t index, float y) {
      y = params.ending.apply(y, read(params.ending.residual, true, index));
      static_cast<Element*>(params.out)[index] = Element(y);
    };
    if (!params.activates) {
      return each_row([&](int64_t row, float sum) {
        if (inside && params.out_is_float) static_cast<float*>(params.out)[row * n + feature] = sum;
        if (inside && !params.out_is_float) write(row * n + feature, sum);
      });
    }
    params.activation.specialise([&](const Activation& activation) {
      // The lane with the gate writes the result, and this far from it is the lane with its up.
      const int apart = activation.paired() ? kStrip : activation.gate == Gate::kInterleaved;
      const int width = apart ? n / 2 : n;
      const int column = apart == 1 ? feature / 2 : feature < width ? feature : feature - width;
      each_row([&](int64_t row, float sum) {
        const Element pre(sum);
        if (inside && params.pre) params.pre[row * n + feature] = pre;
        float x[1] = {pre}, up[1] = {__shfl_xor_sync(~0u, x[0], apart)}, y[1], unused[2][1];
        activation.apply(x, up, y, unused[0], unused[1]);
        if (params.row_weights) y[0] *= params.row_weights[row];
        if (inside && !(lane & apart)) write(row * width + column, y[0]);
      });
    });
  }

 private:
  static constexpr int kLine = WarpPlan::kSumsLine;

  __device__ static float read(const void* matrix, bool inside, int64_t index) {
    return matrix && inside ? static_cast<float>(static_cast<const Element*>(matrix)[index]) : 0;
  }

  __device__ static float* lines(char* shared, const Tile& tile, int warp) {
    return reinterpret_cast<float*>(shared) + warp * tile.width * kLine;
  }
};

}  // namespace grouped_gemm
