// The persistent grouped GEMM for sm_90a. In a block's first warpgroup, one warp loads and one
// schedules. The next two, the consumers, take alternate tiles, so that one's epilogue hides under
// the other's MMAs; or over packed weights, a slab each of every tile. A fourth gathers, if an
// operand needs that.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cutlass_extensions/kernel/turns.cuh"
#include "cutlass_extensions/kernel/widths.cuh"
#include "cutlass_extensions/mainloop/accumulator.cuh"
#include "cutlass_extensions/overlap.cuh"

namespace grouped_gemm {

template <class Config, class Scheduler, class Mainloop, class Epilogue>
struct Kernel {
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads + 32 * Config::kGatherWarps;
  // An SM has 512 registers for each thread of a warpgroup. A ring that the launch chooses takes
  // more of them in the warps that load.
  static constexpr int kLoaderRegisters = Config::kGatherWarps && !Config::kCooperates ? 32 : 40;
  static constexpr int kConsumerRegisters = Config::kGatherWarps ? 256 - kLoaderRegisters : 232;
  static constexpr int kClusterSize = Config::kClusterSize;
  using Pipe = typename Mainloop::Pipe;

  struct Params {
    typename Mainloop::Params mainloop;
    typename Epilogue::Params epilogue;
    typename Scheduler::Params scheduler;
    int head_start;  // see Problem
  };

  struct Storage {
    alignas(1024) char ring[Config::kRingBytes];
    typename Epilogue::Storage epilogue;
    typename Pipe::Barriers barriers;
    typename Scheduler::Storage scheduler;
  };
  static_assert(sizeof(Storage) <= 227 * 1024, "sm_90's shared memory per block");

  __device__ __forceinline__ static void run(const Params& params, Storage& storage) {
    // No block may signal another before that one's barriers exist.
    if (threadIdx.x == 0) {
      Pipe::init(storage.barriers);
      Scheduler::init(storage.scheduler);
      cutlass::arch::fence_barrier_init();
    }
    __syncwarp();
    cute::cluster_sync();

    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp > 1 || !params.head_start) follow_earlier_kernels();
    if (warp < 4) {
      cutlass::arch::warpgroup_reg_dealloc<kLoaderRegisters>();
      if (warp == 0) {
        produce(params, storage);
      } else if (warp == 1 && cute::block_rank_in_cluster() == 0) {
        Scheduler::run(params.scheduler, storage.scheduler);
      }
    } else if (Config::kGatherWarps > 0 && warp >= (1 + kConsumers) * kWarpgroupWarps) {
      cutlass::arch::warpgroup_reg_dealloc<kLoaderRegisters>();
      if constexpr (Config::kGatherWarps > 0) gather(params, storage);
    } else {
      cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
      consume(params, storage, warp / 4 - 1);
    }

    // Nor may a block leave while the other can still signal it.
    cute::cluster_sync();
  }

 private:
  __device__ static Pipe pipe(const Params& params, Storage& storage, const Tile& tile) {
    return {params.scheduler.tiling.shape, storage.ring, storage.barriers, tile.step};
  }

  __device__ __forceinline__ static void produce(const Params& params, Storage& storage) {
    for (unsigned serial = 0;; ++serial) {
      const Part tile =
          Scheduler::part(params.scheduler, Scheduler::take(storage.scheduler, serial));
      if (tile.width == 0) return;
      if (serial == 0) {
        if (cute::elect_one_sync()) {
          Mainloop::prefetch(params.mainloop, params.scheduler.tiling.shape, tile,
                             params.head_start);
        }
        __syncwarp();
        follow_earlier_kernels();
      }
      if (cute::elect_one_sync()) {
        Mainloop::load(params.mainloop, pipe(params, storage, tile), tile, Scheduler::kLead,
                       [&] { Scheduler::want_next(storage.scheduler); });
      }
      __syncwarp();
    }
  }

  __device__ __forceinline__ static void gather(const Params& params, Storage& storage) {
    for (unsigned serial = 0;; ++serial) {
      const Part tile =
          Scheduler::part(params.scheduler, Scheduler::take(storage.scheduler, serial));
      if (tile.width == 0) return;
      Mainloop::gather(params.mainloop, pipe(params, storage, tile), tile);
    }
  }

  template <class Acc, class Turns>
  __device__ __forceinline__ static void multiply(const Params& params, Storage& storage, Part tile,
                                                  Acc& acc, const Turns& turns, int consumer) {
    constexpr bool kAdaptsApart = Config::kAdapts && Config::kCooperates;
    const int after = params.mainloop.adapter.after;
    Pipe pipeline = pipe(params, storage, tile);
    if (kAdaptsApart) tile.depth = lesser(tile.depth, after);
    Mainloop::multiply(params.mainloop, pipeline, tile, acc, turns);
    if constexpr (kAdaptsApart) {
      if (tile.depth == after) Mainloop::adapt(pipeline, consumer, acc);
    }
  }

  __device__ __forceinline__ static void consume(const Params& params, Storage& storage,
                                                 int consumer) {
    Epilogue epilogue(storage.epilogue, consumer);
    const Turns<kMmaTurn, Mainloop::kTakesTurns> turns(consumer);

    for (unsigned serial = consumer % Config::kTeams;; serial += Config::kTeams) {
      const int word = Scheduler::take(storage.scheduler, serial);
      Part tile = Scheduler::template part<true>(params.scheduler, word);
      if (tile.width == 0) return epilogue.drain();
      typename Epilogue::Held held;
      with_width<Config>(tile.width, [&](auto width) {
        // Each width has an accumulator of its own: a shared one spills or serialises the MMAs.
        Accumulator<Config::kSlabs / Config::kTileConsumers, decltype(width)::value> acc;
        multiply(params, storage, tile, acc, turns, consumer);
        // Beside the unpacking there is a register for the word, but not one for each field.
        if (Config::kCooperates) tile = Scheduler::template part<true>(params.scheduler, word);
        epilogue.begin(params.epilogue, tile, acc, held);
      });
      epilogue.finish(params.epilogue, tile, held);
    }
  }
};

template <class K>
__global__ void __launch_bounds__(K::kThreads, 1)
    hopper_grouped_gemm(const __grid_constant__ typename K::Params params) {
  extern __shared__ __align__(1024) char shared[];
  K::run(params, *reinterpret_cast<typename K::Storage*>(shared));
}

}  // namespace grouped_gemm
