// Loads an operand whose rows are picked by index. TMA cannot gather on Hopper, so a warpgroup does
// it with cp.async, eight lanes to a line, while TmaLoader brings the other operand.
//
// Beside the MMAs, these warps issue about one instruction in ten cycles, and a wide multiplication
// takes thirty. So a stage's copies have no branch, no division and no multiplication.
#pragma once

#include <cutlass/fast_math.h>

#include "cutlass_extensions/kernel/widths.cuh"
#include "cutlass_extensions/mainloop/pipeline.cuh"

namespace grouped_gemm {

template <class Config>
struct GatherLoader {
  static constexpr int kVectorBytes = 16;

  // Sorted row i is row slots[i] / top_k of the source, which spans under 2^32 whole vectors.
  struct Params {
    const char* source;
    unsigned row_vectors;  // from one row to the next
    int width;
    const int* slots;
    cutlass::FastDivmod top_k;
  };

  // Loads all of a tile's stages. Called by each gathering warp.
  __device__ static void load(const Params& params, const Pipeline<Config>& pipeline,
                              const Tile& tile) {
    if (tile.depth == 0) return;
    if constexpr (Config::kRagged == Ragged::kRows) {
      load_columns(params, pipeline, tile);
    } else {
      load_depths(params, pipeline, tile);
    }
  }

 private:
  static constexpr int kLanes = kLineBytes / kVectorBytes;
  static constexpr int kLinesAtOnce = kWarpgroupThreads / kLanes;  // in one pass
  static constexpr int kRowsLookedUp = kLanes * kLinesAtOnce;
  static constexpr int kBytes = sizeof(typename Config::Factor);
  static constexpr unsigned kNoRow = ~0u;  // past the group's end, which gives zeros

  // The rows are the tile's columns, and the same in every stage.
  __device__ static void load_columns(const Params& params, Pipeline<Config> pipeline,
                                      const Tile& tile) {
    unsigned found[divide_up(Config::kMaxWidth, kRowsLookedUp)],
        rows[Config::kMaxWidth / kLinesAtOnce];
#pragma unroll
    for (int i = 0; i * kRowsLookedUp < Config::kMaxWidth; ++i) {
      found[i] = slot_of(params, tile, tile.column + i * kRowsLookedUp);
    }
#pragma unroll
    for (unsigned& slot : found) slot = place_of(params, slot);
#pragma unroll
    for (int pass = 0; pass * kLinesAtOnce < Config::kMaxWidth; ++pass) {
      rows[pass] = __shfl_sync(~0u, found[pass / kLanes], pass % kLanes, kLanes);
    }
    const char* from = params.source + kVectorBytes * lane();
    const int own_width = params.width - kVectorBytes / kBytes * lane();
    with_width<Config>(tile.width, [&](auto width) {
#pragma unroll 1
      for (int k = 0; k < tile.depth;) {
        pipeline.acquire();
        uint32_t to = own_vector(pipeline.stage().columns);
#pragma unroll 1
        do {
#pragma unroll
          for (int pass = 0; pass < width / kLinesAtOnce; ++pass) {
            const bool may_lack = pass * kLinesAtOnce >= width - Config::kWidthStep;
            copy(true, to + pass * kLinesAtOnce * kLineBytes, address(from, rows[pass], sign_of(k)),
                 k >= own_width || (may_lack && rows[pass] == kNoRow));
          }
          k += Config::kLineDepth, from += kLineBytes;
          to += pipeline.shape.max_width() * kLineBytes;
        } while (Config::kCooperates && k & pipeline.shape.stage_depth() - 1);
        pipeline.arrive_after_copies();
        pipeline.advance();
      }
    });
  }

  // The rows are the depth. Columns past the source's are never stored, and are left as they are.
  __device__ static void load_depths(const Params& params, Pipeline<Config> pipeline,
                                     const Tile& tile) {
    constexpr bool kFeatures = Config::kGathered == Operand::kFeatures;
    constexpr int kSlabs = kFeatures ? Config::kSlabs : Config::kMaxWidth / kSlab;
    constexpr int kPasses = Config::kLineDepth / kLinesAtOnce;
    const int first = (kFeatures ? tile.feature : tile.column) + kVectorBytes / kBytes * lane();
    const int own_width =
        lesser(params.width - first, kFeatures ? Config::kBlockFeatures : tile.width);
    const char* from = params.source + kBytes * int64_t{first};

    unsigned slot = slot_of(params, tile, 0);
#pragma unroll 1
    for (int k = 0; k < tile.depth; k += kRowsLookedUp) {
      const unsigned found = place_of(params, slot);
      slot = slot_of(params, tile, k + kRowsLookedUp);
#pragma unroll
      for (int stage = 0; stage < kLanes / kPasses; ++stage) {
        if (stage > 0 && k + stage * Config::kLineDepth >= tile.depth) return;
        unsigned rows[kPasses];
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          rows[pass] = __shfl_sync(~0u, found, stage * kPasses + pass, kLanes);
        }
        pipeline.acquire();
        const uint32_t to =
            own_vector(kFeatures ? pipeline.stage().features : pipeline.stage().columns);
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          const char* line = address(from, rows[pass], sign_of(k));
#pragma unroll
          for (int slab = 0; slab < kSlabs; ++slab) {
            copy(slab * kSlab < own_width,
                 to + slab * kSlabBytes + pass * kLinesAtOnce * kLineBytes,
                 line + slab * kLineBytes, rows[pass] == kNoRow);
          }
        }
        pipeline.arrive_after_copies();
        pipeline.advance();
      }
    }
  }

  __device__ static int lane() { return threadIdx.x % kLanes; }
  __device__ static int first_line() { return threadIdx.x % kWarpgroupThreads / kLanes; }

  // Of the rows from `first` on, each of a line's lanes looks up that of one pass.
  __device__ static unsigned slot_of(const Params& params, const Tile& tile, int first) {
    const int row = first + first_line() + lane() * kLinesAtOnce;
    return row < tile.size ? params.slots[tile.start + row] : kNoRow;
  }

  // Where this thread writes in the first pass.
  __device__ static uint32_t own_vector(char* operand) {
    return cute::cast_smem_ptr_to_uint(operand) + swizzled(first_line(), kVectorBytes * lane());
  }

  // How many vectors into the source a slot's token starts.
  __device__ static unsigned place_of(const Params& params, unsigned slot) {
    return slot == kNoRow ? kNoRow : params.top_k.div(slot) * params.row_vectors;
  }

  // from + 16 * vectors, in two instructions. `zero` is the offset's high word, and comes from
  // sign_of. With a constant there, ptxas would make a wide multiplication of this; and with a
  // value that is the same in every stage, it would keep all offsets in 64 bits, and spill them.
  __device__ __forceinline__ static const char* address(const char* from, unsigned vectors,
                                                        unsigned zero) {
    asm volatile("{ .reg .b64 w; mov.b64 w, {%1, %2}; shl.b64 w, w, 4; add.u64 %0, %0, w; }"
                 : "+l"(from)
                 : "r"(vectors), "r"(zero));
    return from;
  }

  // Always 0, which the compiler cannot tell.
  __device__ __forceinline__ static unsigned sign_of(int depth) {
    asm("shr.u32 %0, %0, 31;" : "+r"(depth));
    return depth;
  }

  // One vector, if it is wanted. With `zeros`, nothing is read.
  __device__ __forceinline__ static void copy(bool wanted, uint32_t to, const char* from,
                                              bool zeros) {
    asm volatile(
        "{ .reg .pred p, z; setp.ne.b32 p, %2, 0; setp.ne.b32 z, %3, 0;"
        "@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, z; }" ::"r"(to),
        "l"(from), "r"(int{wanted}), "r"(int{zeros}));
  }
};

}  // namespace grouped_gemm
