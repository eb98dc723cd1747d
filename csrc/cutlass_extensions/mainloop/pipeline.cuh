// The ring of operand stages in shared memory, between a loader and the MMAs.
#pragma once

#include <cutlass/arch/barrier.h>

#include "cutlass_extensions/kernel/config.hpp"

namespace grouped_gemm {

template <class Config>
class Pipeline {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  // Operands are slabs of 64 lines of 128 bytes, in TMA's 128-byte swizzle. A line runs along the
  // depth if the operand is depth-major, and along 64 features or columns if not.
  struct Stage {
    char *features, *columns;
  };

  struct Barriers {
    uint64_t full[Config::kMostStages];
    uint64_t empty[Config::kMostStages];
  };

  __device__ static void init(Barriers& barriers) {
    for (int i = 0; i < Config::kMostStages; ++i) {
      Barrier::init(&barriers.full[i], 1 + 32 * Config::kGatherWarps);
      // A loader writes to every block of the cluster, so it waits for the readers in all of them.
      Barrier::init(&barriers.empty[i],
                    Config::kClusterSize * Config::kTileConsumers * kWarpgroupWarps);
    }
  }

  __device__ Pipeline(const Config& shape, char* ring, Barriers& barriers, int step)
      : shape(shape),
        ring_(ring),
        barriers_(barriers),
        phase_(step >= shape.ring().stages),
        index_(step - phase_ * shape.ring().stages) {}

  const Config& shape;

  __device__ Stage stage() const {
    char* features = ring_ + index_ * shape.ring().stage_bytes;
    return {features, features + shape.ring().feature_bytes};
  }

  __device__ int index() const { return index_; }

  __device__ void advance() {
    if (++index_ == shape.ring().stages) {
      index_ = 0;
      phase_ ^= 1;
    }
  }

  // Waits until the stage is free.
  __device__ void acquire() const { Barrier::wait(&barriers_.empty[index_], phase_ ^ 1); }

  // Called by each gathering thread, after its cp.async instructions for the stage.
  __device__ void arrive_after_copies() const {
    cutlass::arch::cpasync_barrier_arrive_noinc(&barriers_.full[index_]);
  }

  // Returns the barrier on which TMA must then deliver `bytes`.
  __device__ uint64_t* expect(int bytes) const {
    Barrier::arrive_and_expect_tx(&barriers_.full[index_], bytes);
    return &barriers_.full[index_];
  }

  __device__ void wait() const { Barrier::wait(&barriers_.full[index_], phase_); }

  // Called by each reading warp.
  __device__ void release(int index) const {
    const unsigned lane = threadIdx.x % 32;
    Barrier::arrive(&barriers_.empty[index], lane, lane < Config::kClusterSize);
  }

 private:
  char* ring_;
  Barriers& barriers_;
  int phase_, index_;
};

}  // namespace grouped_gemm
