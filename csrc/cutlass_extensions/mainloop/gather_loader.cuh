// Loads an operand whose rows are picked by index. TMA cannot gather on Hopper, so two warps do it
// with cp.async, eight lanes to a line, while TmaLoader brings the other operand.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include "cutlass_extensions/mainloop/pipeline.cuh"

namespace grouped_gemm {

template <class Config>
struct GatherLoader {
  // Sorted row i is row slots[i] / top_k of the source, whose width is a multiple of 8.
  struct Params {
    const char* source;
    unsigned row_bytes;
    int width;
    const int* slots;
    unsigned top_k;
  };

  // Loads all of a tile's stages. Called by each gathering warp.
  __device__ static void load(const Params& params, Pipeline<Config> pipeline, const Tile& tile) {
    if (tile.depth == 0) return;
    if constexpr (Config::kRagged == Ragged::kRows) {
      // The rows are the tile's columns, and the same in every stage.
      constexpr int kBlocks = Config::kMaxWidth / kSlab;
      int rows[kBlocks];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) rows[i] = slot(params, tile, tile.column + i * kSlab);
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) rows[i] = source_row(params, rows[i]);
#pragma unroll 1
      for (int k = 0; k < tile.depth; k += Config::kStageDepth) {
        pipeline.acquire();
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) {
          copy<1>(params, pipeline.stage().columns + i * kSlabBytes, rows[i],
                  tile.width - i * kSlab, k, kSlab);
        }
        pipeline.arrive_after_copies();
        pipeline.advance();
      }
    } else {
      // The rows are the depth. Their indices are loaded a stage ahead.
      int next = slot(params, tile, 0);
#pragma unroll 1
      for (int k = 0; k < tile.depth; k += Config::kStageDepth) {
        const int rows = source_row(params, next);
        next = slot(params, tile, k + Config::kStageDepth);
        pipeline.acquire();
        if constexpr (Config::kGathered == Operand::kFeatures) {
          copy<Config::kSlabs>(params, pipeline.stage().features, rows, kSlab, tile.feature,
                               Config::kBlockFeatures);
        } else {
          copy<Config::kMaxWidth / kSlab>(params, pipeline.stage().columns, rows, kSlab,
                                          tile.column, tile.width);
        }
        pipeline.arrive_after_copies();
        pipeline.advance();
      }
    }
  }

 private:
  static constexpr int kLanes = 8;  // to a line, each with 16 bytes
  static_assert(Config::kGatherWarps == 0 || Config::kGatherWarps * 32 == kSlab,
                "a thread for each of a slab's lines");

  __device__ static int lane() { return threadIdx.x % kLanes; }
  // This thread copies lines first_line(), first_line() + 8, ... of a slab.
  __device__ static int first_line() { return threadIdx.x % kSlab / kLanes; }

  // Of the slab that starts at the group's row `row`, each lane looks up one of its eight lines.
  __device__ static int slot(const Params& params, const Tile& tile, int row) {
    row += first_line() + 8 * lane();
    return row < tile.size ? params.slots[tile.start + row] : -1;
  }

  __device__ static int source_row(const Params& params, int slot) {
    return slot < 0 ? -1 : static_cast<int>(slot / params.top_k);
  }

  // Fills `lines` lines of slabs that hold the source's columns from `first` on, `count` in all.
  // Missing rows and columns become zeros.
  template <int Slabs>
  __device__ __forceinline__ static void copy(const Params& params, char* to, int rows, int lines,
                                              int first, int count) {
    to += swizzled(first_line(), 16 * lane());
    first += 8 * lane();
    const char* from = params.source + 2 * int64_t{first};
    if (lines <= 0) return;
    // All shuffles first: between the copies, each would add its whole latency.
    int each[kSlab / 8];
#pragma unroll
    for (int i = 0; i < kSlab / 8; ++i) each[i] = __shfl_sync(~0u, rows, i, kLanes);
#pragma unroll
    for (int i = 0; i < kSlab / 8; ++i) {
      if (i == 4 && lines <= 8 * i) return;  // widths are multiples of 32
      const int row = each[i];
      const char* line = from + uint64_t{params.row_bytes} * static_cast<unsigned>(row);
#pragma unroll
      for (int slab = 0; slab < Slabs; ++slab) {
        if (slab > 0 && slab * kSlab >= count) break;
        cutlass::arch::cp_async_zfill<16, cutlass::arch::CacheOperation::Global>(
            to + slab * kSlabBytes + 8 * i * kLineBytes, line + slab * kLineBytes,
            row >= 0 && first + slab * kSlab < params.width);
      }
    }
  }
};

}  // namespace grouped_gemm
