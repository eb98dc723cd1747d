// Writes an accumulator to global memory: transposed through a ring of small buffers, then by TMA.
// Staging a few rows at a time, not the whole tile, leaves the room for another pipeline stage.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/numeric_conversion.h>

#include <cute/arch/copy_sm90.hpp>

#include "cutlass_extensions/kernel/turns.cuh"
#include "cutlass_extensions/mainloop/accumulator.cuh"
#include "cutlass_extensions/window.hpp"

namespace grouped_gemm {

template <class Config>
class StagedStore {
  using Output = typename Config::Output;
  static constexpr int kBuffers = 3;
  static constexpr int kBoxFeatures = kLineBytes / sizeof(Output);
  static constexpr int kBoxes = Config::kSlabs * kSlab / kBoxFeatures;

 public:
  // A buffer holds this many of the tile's columns, which are rows of the output.
  static constexpr int kBoxRows = 64 / sizeof(Output);
  static_assert(Config::kWidthStep % kBoxRows == 0);

  struct Params {
    CUtensorMap map;
    // TMA adds in L2. Each element is added to once, so the result is deterministic.
    bool accumulate;
  };

  using Buffer = char[kBoxes][kBoxRows * kLineBytes];
  struct alignas(1024) Storage {
    Buffer buffers[kBuffers];  // the consumers take turns with them
  };

  __device__ StagedStore(Storage& storage, int consumer)
      : buffers_(storage.buffers), consumer_(consumer), turns_(consumer) {}

  template <class Acc>
  __device__ __forceinline__ void store(const Params& params, const Tile& tile, const Acc& acc) {
    const Window at =
        Config::kRagged == Ragged::kRows ? Window::ragged(tile) : Window::stacked(tile);
    turns_.wait();
#pragma unroll
    for (int column = 0; column < Acc::kWidth; column += kBoxRows) {
      Buffer& buffer = buffers_[column / kBoxRows % kBuffers];
      stage(buffer, acc, column);
      cute::tma_store_fence();
      // One barrier says both that this buffer is full and that the next is free.
      if (issues()) cute::tma_store_wait<kBuffers - 2>();
      cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, kStaging + consumer_);
      if (issues()) send(params, buffer, tile.feature, at.row + tile.column + column, at);
    }
    if (issues()) cute::tma_store_wait<0>();
    __syncwarp();
    turns_.pass();
  }

 private:
  __device__ static bool issues() { return threadIdx.x % kWarpgroupThreads == 0; }

  // Where byte `byte` of line `line` lies in a swizzled box.
  __device__ static int swizzled(int line, int byte) {
    return line * kLineBytes + (byte ^ (line % 8 * 16));
  }

  template <class Acc>
  __device__ __forceinline__ static void stage(Buffer& buffer, const Acc& acc, int column) {
    constexpr int kRun = sizeof(Output) == 2 ? 16 : 8;  // columns per call
#pragma unroll
    for (int slab = 0; slab < Acc::kSlabs; ++slab) {
#pragma unroll
      for (int line = 0; line < kBoxRows; line += kRun) {
        const float* values = &acc.values[slab][(column + line) / 2];
        if constexpr (sizeof(Output) == 2) {
          stage_halves(buffer[slab] + line * kLineBytes, values);
        } else {
          const int box = 2 * slab + thread_feature() / kBoxFeatures;
          stage_floats(buffer[box] + line * kLineBytes, values);
        }
      }
    }
  }

  // Four 8 by 8 matrices, in the accumulator's order. Each lane names one line of one of them.
  __device__ __forceinline__ static void stage_halves(char* lines, const float* values) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      auto pair = cutlass::NumericArrayConverter<Output, float, 2>::convert(
          cutlass::make_Array(values[2 * i], values[2 * i + 1]));
      pairs[i] = reinterpret_cast<const uint32_t&>(pair);
    }
    const int lane = threadIdx.x % 32, warp = threadIdx.x % kWarpgroupThreads / 32;
    char* to = lines + swizzled(lane / 16 * 8 + lane % 8, warp * 32 + lane / 8 % 2 * 16);
    cute::SM90_U16x8_STSM_T::copy(pairs[0], pairs[1], pairs[2], pairs[3],
                                  *reinterpret_cast<cute::uint128_t*>(to));
  }

  __device__ __forceinline__ static void stage_floats(char* lines, const float* values) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int feature = thread_feature() % kBoxFeatures + i / 2 * 8;
      char* to = lines + swizzled(thread_column() + i % 2, feature * sizeof(float));
      *reinterpret_cast<volatile float*>(to) = values[i];
    }
  }

  __device__ __forceinline__ static void send(const Params& params, Buffer& buffer, int feature,
                                              int row, const Window& at) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int x = feature + box * kBoxFeatures;
      if (params.accumulate) {
        cute::SM90_TMA_REDUCE_ADD_4D::copy(&params.map, buffer[box], x, row, at.z, at.w);
      } else {
        cute::SM90_TMA_STORE_4D::copy(&params.map, buffer[box], x, row, at.z, at.w);
      }
    }
    cute::tma_store_arrive();
  }

  Buffer* buffers_;
  int consumer_;
  Turns<kEpilogueTurn> turns_;
};

}  // namespace grouped_gemm
