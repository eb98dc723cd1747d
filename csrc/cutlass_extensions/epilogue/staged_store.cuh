// An epilogue's last step: writes the accumulator as it is, through the staging buffers and TMA.
#pragma once

#include "cutlass_extensions/epilogue/staging.cuh"
#include "cutlass_extensions/mainloop/accumulator.cuh"
#include "cutlass_extensions/window.hpp"

namespace grouped_gemm {

template <class Config>
class StagedStore {
  using Output = typename Config::Output;
  static constexpr int kBoxFeatures = kLineBytes / sizeof(Output);
  static constexpr int kBoxes = Config::kBlockFeatures / kBoxFeatures;
  static constexpr int kBoxBytes = Staging::kBytes / kBoxes;

 public:
  // The consumers use whole buffers in turn, or else each the boxes of its own slab.
  static constexpr bool kTakesTurns = !Config::kCooperates;
  // A buffer holds this many of the tile's columns, which are rows of the output.
  static constexpr int kBoxRows = kBoxBytes / kLineBytes;
  static_assert(Config::kWidthStep % kBoxRows == 0);

  struct Params {
    CUtensorMap map;
    // TMA adds in L2. Each element is added to once, so the result is deterministic.
    bool accumulate;
  };

  struct Held {};  // nothing is left for later
  __device__ static void store_held(const Params&, const Tile&, const Held&, Staging&, int) {}

  template <class Acc>
  __device__ __forceinline__ static void store(const Params& params, const Part& tile,
                                               const Acc& acc, Held&, Staging& staging,
                                               int consumer) {
    const Window at =
        Config::kRagged == Ragged::kRows ? Window::ragged(tile) : Window::stacked(tile);
    const bool issues = threadIdx.x % kWarpgroupThreads == 0;
    if constexpr (!kTakesTurns) {  // the last tile's stores were left to run under this one's MMAs
      if (issues) cute::tma_store_wait<0>();
      __syncwarp();
      Staging::sync(consumer);
    }
    int first_box = Acc::block_slab(0) * kSlab / kBoxFeatures;
    // Or every address would be kept from tile to tile, and registers would spill.
    if constexpr (Config::kCooperates) asm volatile("" : "+r"(first_box));
#pragma unroll
    for (int column = 0; column < Acc::kWidth; column += kBoxRows) {
      char* buffer = staging.buffers[column / kBoxRows % Staging::kBuffers] + first_box * kBoxBytes;
      stage(buffer, acc, column);
      cute::tma_store_fence();
      // One barrier says both that this buffer is full and that the next is free.
      if (issues) cute::tma_store_wait<Staging::kBuffers - 2>();
      Staging::sync(consumer);
      if (issues) send(params, buffer, tile, first_box, at.row + tile.column + column, at);
    }
    if (kTakesTurns && issues) cute::tma_store_wait<0>();
    __syncwarp();
  }

 private:
  template <class Acc>
  __device__ __forceinline__ static void stage(char* buffer, const Acc& acc, int column) {
    constexpr int kColumns = sizeof(Output) == 2 ? 16 : 8;  // columns at a time
#pragma unroll
    for (int slab = 0; slab < Acc::kSlabs; ++slab) {
#pragma unroll
      for (int line = 0; line < kBoxRows; line += kColumns) {
        const float* values = &acc.values[slab][(column + line) / 2];
        if constexpr (sizeof(Output) == 2) {
          uint32_t pairs[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) pairs[i] = pack<Output>(values[2 * i], values[2 * i + 1]);
          store_transposed(buffer + slab * kBoxBytes + line * kLineBytes, pairs);
        } else {
          const int box = 2 * slab + thread_feature() / kBoxFeatures;
          stage_floats(buffer + box * kBoxBytes + line * kLineBytes, values);
        }
      }
    }
  }

  __device__ __forceinline__ static void stage_floats(char* lines, const float* values) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int feature = thread_feature() % kBoxFeatures + i / 2 * 8;
      char* to = lines + swizzled(thread_column() + i % 2, feature * sizeof(float));
      *reinterpret_cast<volatile float*>(to) = values[i];
    }
  }

  __device__ __forceinline__ static void send(const Params& params, char* buffer, const Part& tile,
                                              int first_box, int row, const Window& at) {
#pragma unroll
    for (int box = 0; box < kBoxes / Config::kTileConsumers; ++box) {
      if (box * kBoxFeatures == tile.slabs * kSlab) break;
      const int x = tile.feature + (first_box + box) * kBoxFeatures;
      const char* from = buffer + box * kBoxBytes;
      if (params.accumulate) {
        cute::SM90_TMA_REDUCE_ADD_4D::copy(&params.map, from, x, row, at.z, at.w);
      } else {
        cute::SM90_TMA_STORE_4D::copy(&params.map, from, x, row, at.z, at.w);
      }
    }
    cute::tma_store_arrive();
  }
};

}  // namespace grouped_gemm
