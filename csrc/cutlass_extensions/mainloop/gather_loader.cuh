// Loads an operand whose rows are picked by index. TMA cannot gather on Hopper, so a warpgroup does
// it with cp.async, eight lanes to a line, while TmaLoader brings the other operand.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include "cutlass_extensions/mainloop/pipeline.cuh"

namespace grouped_gemm {

template <class Config>
struct GatherLoader {
  // Sorted row i is row slots[i] / top_k of the source, which is in whole vectors of 16 bytes.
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
      constexpr int kBlocks = divide_up(Config::kMaxWidth, kSlab);
      int slots[kBlocks], rows[kBlocks][kPasses];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) slots[i] = slot(params, tile, tile.column + i * kSlab);
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) share_rows(params, slots[i], rows[i]);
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
      // The rows are the depth. Their slots are loaded a stage ahead.
      int next = slot(params, tile, 0);
#pragma unroll 1
      for (int k = 0; k < tile.depth; k += Config::kStageDepth) {
        int rows[kPasses];
        share_rows(params, next, rows);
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
  static constexpr int kLinesAtOnce = kWarpgroupThreads / kLanes, kPasses = kSlab / kLinesAtOnce;

  __device__ static int lane() { return threadIdx.x % kLanes; }
  __device__ static int first_line() { return threadIdx.x % kWarpgroupThreads / kLanes; }

  // Of the slab that starts at the group's row `row`, each lane looks up one pass's line.
  __device__ static int slot(const Params& params, const Tile& tile, int row) {
    row += first_line() + lane() % kPasses * kLinesAtOnce;
    return row < tile.size ? params.slots[tile.start + row] : -1;
  }

  __device__ __forceinline__ static void share_rows(const Params& params, int slot,
                                                    int (&rows)[kPasses]) {
    const int row = slot < 0 ? -1 : static_cast<int>(slot / params.top_k);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) rows[i] = __shfl_sync(~0u, row, i, kLanes);
  }

  // Fills `lines` lines of slabs that hold the source's columns from `first` on, `count` in all.
  // Missing rows and columns become zeros.
  template <int Slabs>
  __device__ __forceinline__ static void copy(const Params& params, char* to,
                                              const int (&rows)[kPasses], int lines, int first,
                                              int count) {
    to += swizzled(first_line(), 16 * lane());
    constexpr int kBytes = sizeof(typename Config::Factor);
    first += 16 / kBytes * lane();
    const char* from = params.source + kBytes * int64_t{first};
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      if (i * kLinesAtOnce % Config::kWidthStep == 0 && i * kLinesAtOnce >= lines) return;
      const char* line = from + uint64_t{params.row_bytes} * static_cast<unsigned>(rows[i]);
#pragma unroll
      for (int slab = 0; slab < Slabs; ++slab) {
        if (slab > 0 && slab * kSlab >= count) break;
        cutlass::arch::cp_async_zfill<16, cutlass::arch::CacheOperation::Global>(
            to + slab * kSlabBytes + i * kLinesAtOnce * kLineBytes, line + slab * kLineBytes,
            rows[i] >= 0 && first + slab * kSlab < params.width);
      }
    }
  }
};

}  // namespace grouped_gemm
