// Makes the two consumer warpgroups use something alternately, the first one first.
#pragma once

#include <cutlass/arch/barrier.h>

#include "cutlass_extensions/kernel/config.hpp"

namespace grouped_gemm {

// Unless Needed, it does nothing.
template <int FirstBarrier, bool Needed>
class Turns {
 public:
  __device__ explicit Turns(int consumer) : consumer_(consumer) {
    if (consumer == 1) pass();
  }

  __device__ void wait() const {
    if (Needed) cutlass::arch::NamedBarrier::sync(kThreads, FirstBarrier + consumer_);
  }

  __device__ void pass() const {
    if (Needed) cutlass::arch::NamedBarrier::arrive(kThreads, FirstBarrier + 1 - consumer_);
  }

 private:
  static constexpr int kThreads = kConsumers * kWarpgroupThreads;
  int consumer_;
};

}  // namespace grouped_gemm
