// Casts 16-bit rows and weights to e4m3, each line with a scale of its own. A team of threads holds
// a line in registers while it finds the peak. Of a longer line, it reads the rest again.
//
// A kind of Lines has kAcross teams side by side, in neighbouring lanes. A thread holds kRuns runs
// of each of kLines lines. find(i) is the i-th line that is to be cast, or else past the last.
#pragma once

#include "cutlass_extensions/fp8/run.cuh"
#include "cutlass_extensions/overlap.cuh"
#include "cutlass_extensions/quantized/weights.hpp"
#include "grouped_gemm/runtime/problem.hpp"

namespace grouped_gemm::fp8 {

inline constexpr int kLeastThreads = 256;  // of a block
template <class Lines>                     // which then hold 128 KB, half of an SM's registers
inline constexpr int kMostThreads = 4096 / (Lines::kLines * Lines::kRuns);

// Tokens. With `rows`, each one's scale goes to the sorted rows of its slots, and with `gathers` so
// do its values. Those are contiguous, in whole runs. With KeepsOrder, they are not yet for the
// MMAs.
template <bool KeepsOrder>
struct Rows {
  static constexpr int kAcross = 1, kLines = 1, kRuns = 4;
  Stack tokens, rows, values;
  float* scales;
  bool gathers;
  UsedRows used;

  GG_HOST_DEVICE int matrices() const { return 1; }
  GG_HOST_DEVICE int lines() const { return tokens.rows; }
  GG_HOST_DEVICE int runs() const { return values.columns / kRun; }
  __device__ int find(int index) const {
    return index < used.count(lines()) ? used[index] : lines();
  }

  __device__ __forceinline__ void load(int, int line, int run, Run* to) const {
    *to = Run::load(static_cast<const uint16_t*>(tokens.data) + line * tokens.row_stride,
                    run * kRun, tokens.columns);
  }

  __device__ __forceinline__ void store(int, int line, int run, uint4 bytes) const {
    if (KeepsOrder) bytes = in_first_order(bytes);
    each_row(line, gathers, [&](int row) {
      static_cast<uint4*>(values.data)[int64_t{row} * runs() + run] = bytes;
    });
  }

  __device__ void store_scale(int, int line, float scale) const {
    each_row(line, rows.data, [&](int row) { scales[row] = scale; });
  }

  // Nothing reads the row of a dropped slot.
  template <class F>
  __device__ __forceinline__ void each_row(int token, bool sorted, F f) const {
    if (!sorted) return f(token);
    const int top_k = rows.columns, *own = static_cast<const int*>(rows.data) + token * top_k;
#pragma unroll 4
    for (int slot = 0; slot < top_k; ++slot) {
      if (const int row = __ldg(own + slot); row >= 0) f(row);
    }
  }
};

// The features of [E, N, K], packed as quantized/weights.hpp says. `lies` is that weight as it
// lies: itself, or with Transposed, [E, K, N].
template <bool Transposed>
struct Weight {
  static constexpr int kAcross = 8, kLines = Transposed ? 4 : 1, kRuns = Transposed ? 2 : 4;
  Stack lies, values;
  float* scales;

  GG_HOST_DEVICE int matrices() const { return values.count; }
  GG_HOST_DEVICE int lines() const { return values.rows * kStrip; }
  GG_HOST_DEVICE int runs() const { return values.columns * sizeof(int) / (kStrip * kRun); }
  __device__ int find(int index) const { return index; }

  __device__ __forceinline__ void load(int matrix, int line, int run, Run* to) const {
    const uint16_t* from = static_cast<const uint16_t*>(lies.data) + matrix * lies.stride;
    if constexpr (Transposed) {
      const int features = lies.columns - line, depths = features > 0 ? lies.rows - run * kRun : 0;
      from += run * kRun * lies.row_stride + line;
      auto next = [&](int i) {  // a line's end shares 16 bytes with what this reads past it
        const uint2 words = i < depths ? __ldg(reinterpret_cast<const uint2*>(from)) : uint2{};
        from += lies.row_stride;
        return words;
      };
#pragma unroll
      for (int i = 0; i < kRun / 2; ++i) {
        const uint2 a = next(2 * i), b = next(2 * i + 1);
#pragma unroll
        for (int f = 0; f < kLines; ++f) {
          const uint32_t pair =
              __byte_perm(f < 2 ? a.x : a.y, f < 2 ? b.x : b.y, f % 2 ? 0x7632 : 0x5410);
          to[f].pairs[i] = f < features ? pair : 0;
        }
      }
    } else {
      *to =
          Run::load(from + line * lies.row_stride, run * kRun, line < lies.rows ? lies.columns : 0);
    }
  }

  __device__ __forceinline__ void store(int matrix, int line, int run, const uint4& bytes) const {
    const int64_t strip = matrix * values.rows + line / kStrip;
    static_cast<uint4*>(values.data)[(strip * runs() + run) * kStrip + line % kStrip] = bytes;
  }

  __device__ void store_scale(int matrix, int line, float scale) const {
    scales[int64_t{matrix} * lines() + line] = scale;
  }
};

// How a launch shares the lines out.
template <class Lines>
struct Teams {
  int size = 1, threads, block_lines, blocks_each;  // the last for each matrix

  explicit Teams(const Lines& lines) {
    while (size * Lines::kRuns < lines.runs() && size * Lines::kAcross < kMostThreads<Lines>)
      size *= 2;
    threads = std::max(size * Lines::kAcross, kLeastThreads);
    block_lines = threads / size * Lines::kLines;
    blocks_each = divide_up(lines.lines(), block_lines);
  }
};

template <class Element, class Lines>
__global__ void __launch_bounds__(kMostThreads<Lines>)
    cast_lines(const __grid_constant__ Lines lines, const Teams<Lines> teams, bool is_early) {
  constexpr int kAcross = Lines::kAcross, kLines = Lines::kLines, kRuns = Lines::kRuns;
  __shared__ uint32_t peaks[kLeastThreads / 64 * kAcross * kLines];  // of teams that span warps
  const int span = teams.size * kAcross, member = threadIdx.x / kAcross & teams.size - 1;
  const int own = (threadIdx.x / span * kAcross + threadIdx.x % kAcross) * kLines;
  // The last lines come first: the kernel before this one has left them in L2.
  const int block = gridDim.x - 1 - blockIdx.x, matrix = block / teams.blocks_each;
  if (span > 32) {
    if (threadIdx.x < teams.block_lines) peaks[threadIdx.x] = 0;
    __syncthreads();
  }
  if (is_early) let_next_kernel_start();  // a product, which may then have a head start
  follow_earlier_kernels();
  const int line = lines.find((block - matrix * teams.blocks_each) * teams.block_lines + own);
  const int runs = line < lines.lines() ? lines.runs() : 0, step = teams.size * kRuns;

  Run held[kRuns][kLines];
  auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) lines.load(matrix, line, first + i * teams.size, held[i]);
  };
  Peak peak[kLines];
  int first = member;
#pragma unroll 1
  for (; first < runs; first += step) {
    load(first);
#pragma unroll
    for (int i = 0; i < kRuns * kLines; ++i) {
#pragma unroll
      for (uint32_t pair : held[i / kLines][i % kLines].pairs) peak[i % kLines].add(pair);
    }
  }

  uint32_t most[kLines];
#pragma unroll
  for (int i = 0; i < kLines; ++i) {
    most[i] = peak[i].magnitude();
    for (int distance = kAcross; distance < min(span, 32); distance *= 2) {
      most[i] = max(most[i], __shfl_xor_sync(~0u, most[i], distance));
    }
    if (span > 32 && threadIdx.x % 32 < kAcross) atomicMax(&peaks[own + i], most[i]);
  }
  if (span > 32) __syncthreads();
  LineScale scales[kLines];
#pragma unroll
  for (int i = 0; i < kLines; ++i) {
    scales[i] = scale_of<Element>(span > 32 ? peaks[own + i] : most[i]);
    if (member == 0 && runs > 0)
      lines.store_scale(matrix, line + i, __uint_as_float(scales[i].scale));
  }

#pragma unroll 1
  for (first -= step; first >= 0; first -= step) {
#pragma unroll
    for (int i = 0; i < kRuns * kLines; ++i) {
      const int run = first + i / kLines * teams.size;
      if (run >= runs) break;
      lines.store(matrix, line + i % kLines, run,
                  held[i / kLines][i % kLines].template encode<Element>(scales[i % kLines]));
    }
    if (first >= step) load(first - step);
  }
}

}  // namespace grouped_gemm::fp8
