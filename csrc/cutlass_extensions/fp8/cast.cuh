// Casts 16-bit rows and weights to e4m3, each line with a scale of its own. A line is read twice:
// for its peak, and then from the cache for its values.
#pragma once

#include <cuda_fp8.h>

#include "cutlass_extensions/fp8/recipe.hpp"
#include "cutlass_extensions/quantized/weights.hpp"
#include "grouped_gemm/runtime/problem.hpp"

namespace grouped_gemm::fp8 {

inline constexpr int kCastThreads = 256;
inline constexpr int kCastTile = 64;  // a weight's features and depths, for a block at a time

// Eight 16-bit values.
struct alignas(16) Eight {
  uint16_t bits[8];

  // From that column of an aligned line. Past its end they are zeros.
  __device__ static Eight load(const void* line, int column, int columns) {
    const uint16_t* from = static_cast<const uint16_t*>(line) + column;
    if (column + 8 <= columns) return *reinterpret_cast<const Eight*>(from);
    Eight rest;
#pragma unroll
    for (int i = 0; i < 8; ++i) rest.bits[i] = column + i < columns ? from[i] : 0;
    return rest;
  }

  // As integers, magnitudes keep their order, with NaN above infinity.
  __device__ uint32_t magnitude(int i) const { return bits[i] & 0x7fff; }
};

template <class Element>
__device__ float widen(uint16_t bits) {
  return static_cast<float>(Element::bitcast(bits));
}

template <class Element>
__device__ LineScale scale_of(uint32_t magnitude) {
  return LineScale::of(__float_as_uint(widen<Element>(magnitude)));
}

// Places 4 * quarter to 4 * quarter + 3 of a run. value(depth) gives the bits at a depth of it.
template <class Element, class F>
__device__ __forceinline__ uint32_t encode(int quarter, const LineScale& scale, F value) {
  auto at = [&](int i) {
    return widen<Element>(value(depth_at(4 * quarter + i))) * __uint_as_float(scale.inverse);
  };
  auto pair = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({at(i), at(i + 1)}, __NV_SATFINITE, __NV_E4M3);
  };
  return pair(0) | pair(2) << 16;
}

// A warp to each token, which it writes to the sorted row of each of its slots. With null `rows`,
// a token is a row. `values` is contiguous, in whole runs.
template <class Element>
__global__ void __launch_bounds__(kCastThreads)
    cast_rows(const Stack tokens, const Stack rows, const Stack values, float* scales) {
  const int lane = threadIdx.x % 32, columns = tokens.columns;
  const int64_t token = (int64_t{blockIdx.x} * kCastThreads + threadIdx.x) / 32;
  if (token >= tokens.rows) return;
  const void* line = tokens.at(0, token, 0);
  uint32_t peak = 0;
#pragma unroll 4
  for (int column = 8 * lane; column < columns; column += 8 * 32) {
    const Eight x = Eight::load(line, column, columns);
#pragma unroll
    for (int i = 0; i < 8; ++i) peak = max(peak, x.magnitude(i));
  }
  const LineScale scale = scale_of<Element>(__reduce_max_sync(~0u, peak));

  const int top_k = rows.data ? rows.columns : 1;
  auto row_of = [&](int slot) -> int64_t {  // negative for a dropped one, whose row nothing reads
    return rows.data ? static_cast<const int*>(rows.data)[token * top_k + slot] : token;
  };
  for (int slot = lane; slot < top_k; slot += 32) {
    if (const int64_t row = row_of(slot); row >= 0) scales[row] = __uint_as_float(scale.scale);
  }
  for (int column = kRun * lane; column < columns; column += kRun * 32) {
    const Eight x[2] = {Eight::load(line, column, columns), Eight::load(line, column + 8, columns)};
    auto word = [&](int quarter) {
      return encode<Element>(quarter, scale, [&](int k) { return x[k / 8].bits[k % 8]; });
    };
    const uint4 run = {word(0), word(1), word(2), word(3)};
    for (int slot = 0; slot < top_k; ++slot) {
      const int64_t row = row_of(slot);
      if (row >= 0) *static_cast<uint4*>(values.at(0, row, column)) = run;
    }
  }
}

// A block to each kCastTile features of [E, N, K], which it packs as quantized/weights.hpp says.
// `lines` is that weight as it lies: itself, or with Transposed, [E, K, N].
template <class Element, bool Transposed>
__global__ void __launch_bounds__(kCastThreads)
    cast_weight(const Stack lines, const Stack values, float* scales) {
  constexpr int kLanes = kCastTile / 8, kLinesAtOnce = kCastThreads / kLanes;
  constexpr int kPasses = kCastTile / kLinesAtOnce, kPieceDepth = 2 * kRun;
  __shared__ Eight tile[kCastTile][kLanes + 1];  // padded against bank conflicts
  __shared__ uint32_t peaks[kCastTile];
  const int strips = values.rows, blocks_each = divide_up(strips, kCastTile / kStrip);
  const int matrix = blockIdx.x / blocks_each, first = blockIdx.x % blocks_each * kCastTile;
  const int depth = Transposed ? lines.rows : lines.columns;
  const int own_line = threadIdx.x / kLanes, own_vector = threadIdx.x % kLanes;
  auto load = [&](int k, int pass) {
    const int line = (Transposed ? k : first) + pass * kLinesAtOnce + own_line;
    const int column = (Transposed ? first : k) + 8 * own_vector;
    return Eight::load(lines.at(matrix, line, 0), column, line < lines.rows ? lines.columns : 0);
  };

  // A thread's values belong to eight features, or to one for each pass.
  uint32_t own_peaks[Transposed ? 8 : kPasses] = {};
#pragma unroll 2
  for (int k = 0; k < depth; k += kCastTile) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const Eight x = load(k, pass);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        uint32_t& peak = own_peaks[Transposed ? i : pass];
        peak = max(peak, x.magnitude(i));
      }
    }
  }
  if (threadIdx.x < kCastTile) peaks[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < (Transposed ? 8 : kPasses); ++i) {
    atomicMax(&peaks[Transposed ? 8 * own_vector + i : i * kLinesAtOnce + own_line], own_peaks[i]);
  }
  __syncthreads();

  // A warp packs one piece of one strip of each tile.
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, piece = warp % 2;
  const int strip = first / kStrip + warp / 2, feature = warp / 2 * kStrip + lane / 4;
  const LineScale own[2] = {scale_of<Element>(peaks[feature]),
                            scale_of<Element>(peaks[feature + 8])};
  if (strip < strips && piece == 0 && lane % 4 == 0) {
    float* to = scales + (int64_t{matrix} * strips + strip) * kStrip + lane / 4;
    to[0] = __uint_as_float(own[0].scale), to[8] = __uint_as_float(own[1].scale);
  }
  for (int k = 0; k < depth; k += kCastTile) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      tile[pass * kLinesAtOnce + own_line][own_vector] = load(k, pass);
    }
    __syncthreads();
    auto word = [&](int run, int half) {
      return encode<Element>(lane % 4, own[half], [&](int in_run) {
        const int n = feature + 8 * half, at = piece * kPieceDepth + run * kRun + in_run;
        return Transposed ? tile[at][n / 8].bits[n % 8] : tile[n][at / 8].bits[at % 8];
      });
    };
    const uint4 words = {word(0, 0), word(0, 1), word(1, 0), word(1, 1)};
    if (strip < strips) {
      static_cast<uint4*>(
          values.at(matrix, strip, 0))[int64_t{k / kPieceDepth + piece} * 32 + lane] = words;
    }
    __syncthreads();
  }
}

}  // namespace grouped_gemm::fp8
