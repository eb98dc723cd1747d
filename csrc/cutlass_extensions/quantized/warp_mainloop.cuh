// One tile's reduction in the warp-level kernel: cp.async fills a ring of stages, and each warp
// unpacks its own weights into the registers of mma.sync.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "cutlass_extensions/kernel/config.hpp"
#include "cutlass_extensions/quantized/plan.hpp"
#include "cutlass_extensions/quantized/unpack.cuh"

namespace grouped_gemm {

template <class Element>
using WarpMma =
    std::conditional_t<std::is_same_v<Element, cutlass::half_t>, cute::SM80_16x8x16_F32F16F16F32_TN,
                       cute::SM80_16x8x16_F32BF16BF16F32_TN>;

// Sorted row i is row slots[i] / top_k of the source, or row i if slots is null.
struct Tokens {
  const char* source;
  int64_t row_bytes;
  const int* slots;
  int top_k;
};

// A warp's part of a tile.
struct WarpTile {
  int split;                      // its turn along the depth
  int strips[WarpPlan::kStrips];  // of the matrix; they may lie past its end
};

// values[strip][j][2 * h + c] holds feature lane / 4 + 8 * h and column 8 * j + 2 * (lane % 4) + c.
template <int Width>
struct WarpSums {
  float values[WarpPlan::kStrips][Width / 8][4] = {};
};

template <class Element, Format format, bool Narrow, int Width>
class WarpMainloop {
  using Unpack = Unpacker<Element, format>;
  static constexpr int kDepth = WarpPlan::warp_depth(layout_of(format), Narrow);  // in a stage
  static constexpr int kPieces = kDepth / Unpack::kPieceDepth;
  static constexpr int kWarpBytes = kPieces * kPieceBytes;  // of each of its strips

  struct alignas(32) Weights {
    char values[WarpPlan::kStrips][kPieces][kPieceBytes];
    char scales[WarpPlan::kStrips][kDepth / Unpack::kSmallestGroup * Unpack::kGroupBytes];
    int8_t zeros[WarpPlan::kStrips][kDepth / kRun][kStrip];
  };
  static_assert(sizeof(Weights) == WarpPlan::warp_bytes(layout_of(format), Narrow));

  static constexpr int kThreads = 32 * WarpPlan::kWarps, kLinesAtOnce = kThreads / 8;
  static constexpr int kPasses = divide_up(Width, kLinesAtOnce);
  // A stage is the warps' weights, and then the tokens as swizzled slabs of 64 of the depth.
  static constexpr int kTokensAt = WarpPlan::kWarps * sizeof(Weights);
  static constexpr int kSlabBytes = Width * kLineBytes;

 public:
  __device__ WarpMainloop(const QuantizedWeights& weights, const Tokens& tokens,
                          const WarpPlan& plan, const Tile& tile, const WarpTile& part,
                          char* shared)
      : weights_(weights), plan_(plan), shared_(shared), split_(part.split) {
#pragma unroll
    for (int i = 0; i < WarpPlan::kStrips; ++i) {
      values_[i] = weights.values +
                   weights.strip(tile.group, part.strips[i]) * weights.pieces * kPieceBytes +
                   split_ * kWarpBytes + 16 * lane();
    }
    strip_ = weights.strip(tile.group, lane() < 16 ? part.strips[0] : part.strips[1]);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int line = threadIdx.x / 8 + i * kLinesAtOnce;
      int row = tile.start + tile.column + line;
      const bool used = line < tile.width && tile.column + line < tile.size;
      if (used && tokens.slots) row = tokens.slots[row] / tokens.top_k;
      rows_[i] = used ? tokens.source + row * tokens.row_bytes : nullptr;
    }
  }

  __device__ __forceinline__ void multiply(WarpSums<Width>& sums) {
    if constexpr (format == Format::kFp8) {  // which has no small groups
      run<kDepth>(sums);
    } else if (Unpack::kFixedGroup || 1 << weights_.group_shift < kDepth) {
      run<Unpack::kSmallestGroup>(sums);
    } else if constexpr (!Unpack::kFixedGroup) {
      run<kDepth>(sums);
    }
    if constexpr (Unpack::kHeadBytes > 0) {
#pragma unroll
      for (int i = 0; i < 2 * WarpPlan::kStrips; ++i) {
        const float factor = Unpack::factor(weights_, __shfl_sync(~0u, strip_, i / 2 * 16), i % 2);
#pragma unroll
        for (auto& values : sums.values[i / 2])
          values[i % 2 * 2] *= factor, values[i % 2 * 2 + 1] *= factor;
      }
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ int stage_depth() const { return kDepth << plan_.split_shift; }
  __device__ static Weights& own(char* stage) {
    return reinterpret_cast<Weights*>(stage)[threadIdx.x / 32];
  }

  template <int GroupDepth>
  __device__ __forceinline__ void run(WarpSums<Width>& sums) {
    const int step = stage_depth(), bytes = kTokensAt + 2 * plan_.max_width() * step;
    constexpr int kAhead = WarpPlan::kStages - 1;
    int filling = 0;
#pragma unroll 1
    for (int k = -kAhead * step; k < weights_.depth; k += step) {
      cutlass::arch::cp_async_wait<kAhead - 1>();
      if (k >= 0) __syncthreads();
      if (k + kAhead * step < weights_.depth)
        load<GroupDepth>(shared_ + filling, k + kAhead * step);
      cutlass::arch::cp_async_fence();
      filling = filling == kAhead * bytes ? 0 : filling + bytes;  // which is the oldest stage
      if (k >= 0) consume<GroupDepth>(shared_ + filling, sums);
    }
  }

  // Copies `bytes` of 16, and zeroes the rest.
  __device__ __forceinline__ static void copy(void* to, const void* from, int bytes = 16) {
    asm volatile(
        "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(cute::cast_smem_ptr_to_uint(to)),
        "l"(from), "r"(bytes));
  }

  // Past the depth the tokens are zeros, so there any weights will do. Columns that no row fills
  // keep what they held, which reaches only their own sums.
  template <int GroupDepth>
  __device__ __forceinline__ void load(char* stage, int k) {
    Weights& to = own(stage);
    const int own_k = k + split_ * kDepth;
#pragma unroll
    for (int i = 0; i < WarpPlan::kStrips; ++i) {
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        if (own_k + piece * Unpack::kPieceDepth >= weights_.depth) continue;
        copy(to.values[i][piece] + 16 * lane(), values_[i] + piece * kPieceBytes);
      }
      values_[i] += plan_.splits() * kWarpBytes;
    }
    constexpr int kParts = Unpack::kGroupBytes / 16;
    const int strip = lane() / 16, run = lane() % 16 / kParts, part = lane() % kParts;
    if (run < kDepth / GroupDepth) {
      const int group = weights_.group(own_k + run * GroupDepth);
      copy(to.scales[strip] + 16 * (lane() % 16),
           Unpack::group_scales(weights_, strip_, group) + 16 * part);
      if (!Unpack::kFixedGroup && weights_.zeros && part == 0) {
        copy(to.zeros[strip][run], weights_.zeros + (strip_ * weights_.groups + group) * kStrip);
      }
    }

    char* slab = stage + kTokensAt + swizzled(threadIdx.x / 8, threadIdx.x % 8 * 16);
    if (!rows_[0]) return;
    if (k + stage_depth() <= weights_.depth) {
      load_tokens<true>(slab, k + threadIdx.x % 8 * 8);
    } else {
      load_tokens<false>(slab, k + threadIdx.x % 8 * 8);
    }
  }

  template <bool Whole>
  __device__ __forceinline__ void load_tokens(char* slab, int k) const {
#pragma unroll 1
    for (int split = 0; split < plan_.splits(); ++split) {
#pragma unroll
      for (int j = 0; j < kDepth / kSlab; ++j, k += kSlab, slab += kSlabBytes) {
        const int count = Whole ? 8 : max(min(weights_.depth - k, 8), 0);
#pragma unroll
        for (int i = 0; i < kPasses; ++i) {
          if (!rows_[i]) continue;
          copy(slab + i * kLinesAtOnce * kLineBytes, rows_[i] + (count ? 2 * int64_t{k} : 0),
               2 * count);
        }
      }
    }
  }

  template <int GroupDepth>
  __device__ __forceinline__ void consume(char* stage, WarpSums<Width>& sums) const {
    const Weights& from = own(stage);
    const char* tokens = stage + kTokensAt + split_ * (kDepth / kSlab) * kSlabBytes;
    Unpack unpackers[WarpPlan::kStrips];
    uint4 pieces[WarpPlan::kStrips];
#pragma unroll
    for (int k = 0; k < kDepth; k += kRun) {
      uint32_t a[WarpPlan::kStrips][2][4];
#pragma unroll
      for (int i = 0; i < WarpPlan::kStrips; ++i) {
        if (k % Unpack::kPieceDepth == 0) {
          pieces[i] = Unpack::part_of(from.values[i][k / Unpack::kPieceDepth]);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int at = k + half * kSliceDepth, run = at / GroupDepth;
          if (at % GroupDepth == 0) {
            unpackers[i].set_group(from.scales[i] + run * Unpack::kGroupBytes,
                                   from.zeros[i][0] + run * kStrip, weights_.zeros);
          }
          unpackers[i].slice(pieces[i], at % Unpack::kPieceDepth / kSliceDepth, a[i][half]);
        }
      }
#pragma unroll
      for (int j = 0; j < Width / 8; ++j) {
        const char* line = tokens + k / kSlab * kSlabBytes + 8 * j * kLineBytes +
                           swizzled(lane() % 8, k % kSlab * 2 + lane() / 8 * 16);
        uint32_t b[4];
        cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(line), b[0], b[1],
                                      b[2], b[3]);
#pragma unroll
        for (int n = 0; n < 2 * WarpPlan::kStrips; ++n) {
          const int slice = n / WarpPlan::kStrips;
          const uint32_t* w = a[n % WarpPlan::kStrips][slice];
          float* c = sums.values[n % WarpPlan::kStrips][j];
          WarpMma<Element>::fma(c[0], c[1], c[2], c[3], w[0], w[1], w[2], w[3], b[2 * slice],
                                b[2 * slice + 1], c[0], c[1], c[2], c[3]);
        }
      }
    }
  }

  const QuantizedWeights& weights_;
  const WarpPlan& plan_;
  char* shared_;
  int split_;
  const char* values_[WarpPlan::kStrips];  // this lane's bytes of each strip's next piece
  int64_t strip_;                          // whose scales this lane copies
  const char* rows_[kPasses];              // null for an unused line
};

}  // namespace grouped_gemm
