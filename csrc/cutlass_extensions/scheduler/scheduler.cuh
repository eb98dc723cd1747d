// One warp per cluster claims tiles and posts them to a queue in each block's shared memory.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "cutlass_extensions/kernel/config.hpp"
#include "cutlass_extensions/scheduler/claims.cuh"
#include "cutlass_extensions/scheduler/cursor.hpp"
#include "cutlass_extensions/scheduler/warp_lanes.cuh"

namespace grouped_gemm {

template <class Config, Halves halves>
struct Scheduler {
  static constexpr int kSlots = 4;
  static constexpr int kWords = sizeof(Tile) / sizeof(int);
  static_assert(kSlots % kConsumers == 0, "the consumers read alternate slots");
  // The next tile is claimed this much of the depth before the loader needs it: soon enough to hide
  // the atomic, and late enough for neighbouring tiles to start together.
  static constexpr int kLead = 16 * Config::kLineDepth;
  // See Claims. Beside a gathering warpgroup, this warp lacks the registers.
  static constexpr bool kWaves = Config::kGatherWarps == 0;
  using Barrier = cutlass::arch::ClusterBarrier;
  using TransactionBarrier = cutlass::arch::ClusterTransactionBarrier;

  struct Params {
    Tiling<Config> tiling;
    GroupSizes sizes;
    // With tiles dealt round robin instead, clusters drift apart until they no longer share
    // operands in L2. Null does just that, for too few tiles to drift.
    Claims* claims;
    int lap = 2 * tiling.shape.ring().stages;              // the steps after which phases repeat
    int stride = tiling.shape.steps(tiling.shared) % lap;  // of a tile of ragged rows
  };

  struct Storage {
    int slots[kSlots][kWords];
    uint64_t full[kSlots];
    uint64_t empty[kSlots];  // only the first block's are used
    uint64_t wanted;         // likewise
  };

  __device__ static void init(Storage& storage) {
    constexpr int kReaderWarps =
        1 + Config::kGatherWarps + Config::kTileConsumers * kWarpgroupWarps;
    for (int slot = 0; slot < kSlots; ++slot) {
      Barrier::init(&storage.full[slot], 1);
      Barrier::init(&storage.empty[slot], Config::kClusterSize * kReaderWarps);
    }
    Barrier::init(&storage.wanted, 1);
  }

  // Run by one warp of the cluster's first block.
  __device__ static void run(const Params& params, Storage& storage) {
    Cursor<Config, WarpLanes> cursor(params.tiling, params.sizes);
    const int clusters = gridDim.x / Config::kClusterSize;
    int index = blockIdx.x / Config::kClusterSize;
    int step = 0;
    auto claims_here = [&] { return params.claims && WarpLanes::index() == 0; };
    if (kWaves && claims_here()) params.claims->join();
    for (unsigned serial = 0;; ++serial) {
      Tile tile = cursor.seek(index);
      if (tile.width == 0) {
        for (int turn = 0; turn < Config::kTeams; ++turn) post(storage, serial + turn, tile);
        return;
      }
      if (kWaves && serial > 0 && tile.depth > Claims::kLongDepth && claims_here()) {
        params.claims->await_wave(index - clusters, tile.depth);
      }
      if (kWaves) __syncwarp();
      tile.step = step;
      step = after(params, step, tile.depth);
      post(storage, serial, tile);

      Barrier::wait(&storage.wanted, serial % 2);
      if (claims_here()) index = params.claims->make();
      index = clusters + WarpLanes::broadcast(index, 0);
    }
  }

  // Called by one loading thread per block, once for each tile.
  __device__ static void want_next(Storage& storage) {
    if (cute::block_rank_in_cluster() == 0) Barrier::arrive(&storage.wanted);
  }

  // The cluster's tile number `serial`, with a field in each lane. Called by whole warps.
  __device__ static int take(Storage& storage, unsigned serial) {
    const int slot = serial % kSlots;
    Barrier::wait(&storage.full[slot], serial / kSlots % 2);
    const int word = static_cast<volatile int*>(storage.slots[slot])[WarpLanes::index() % kWords];
    // The next post writes through the async proxy. Unfenced, it can overtake the load above.
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
    Barrier::arrive(&storage.empty[slot], 0, WarpLanes::index() == 0);
    return word;
  }

  // This block's part of what `take` gave. Warps that load get all of its columns.
  template <bool Multiplies = false>
  __device__ static Part part(const Params& params, int word) {
    // The shuffles also tell the compiler that the fields are uniform.
    auto field = [&](int i) { return WarpLanes::broadcast(word, i); };
    Tile tile{field(0), field(1), field(2), field(3), field(4), field(5), field(6), field(7)};
    const bool half = params.tiling.features - tile.feature <= Config::kBlockFeatures;
    const int rank = cute::block_rank_in_cluster();
    if (halves == Halves::kByColumns && half && tile.width > Config::kWidthStep) {
      if (!Multiplies) return {tile, Config::kSlabs};
      const int first = divide_up(tile.width, 2 * Config::kWidthStep) * Config::kWidthStep;
      tile.column += rank * first;
      tile.width = rank ? tile.width - first : first;
      return {tile, Config::kSlabs, rank * first};
    }
    const int slabs = halves == Halves::kBySlab && half ? 1 : Config::kSlabs;
    tile.feature += rank * slabs * kSlab;
    return {tile, slabs};
  }

 private:
  // This warp lacks the registers to divide by what the launch has chosen.
  __device__ static int after(const Params& params, int step, int depth) {
    if constexpr (!Config::kCooperates)
      return (step + Config{}.steps(depth)) % (2 * Config::kMostStages);
    step += depth > 0 ? params.stride : 0;
    return step < params.lap ? step : step - params.lap;
  }

  __device__ static void post(Storage& storage, unsigned serial, const Tile& tile) {
    const int slot = serial % kSlots;
    Barrier::wait(&storage.empty[slot], (serial / kSlots + 1) % 2);
    if (const int block = WarpLanes::index(); block < Config::kClusterSize) {
      TransactionBarrier::arrive_and_expect_tx(&storage.full[slot], sizeof(Tile), block, true);
      const int words[kWords] = {tile.group,  tile.start, tile.size,  tile.feature,
                                 tile.column, tile.width, tile.depth, tile.step};
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        cute::store_shared_remote(words[i], cute::cast_smem_ptr_to_uint(&storage.slots[slot][i]),
                                  cute::cast_smem_ptr_to_uint(&storage.full[slot]), block);
      }
    }
    __syncwarp();
  }
};

}  // namespace grouped_gemm
