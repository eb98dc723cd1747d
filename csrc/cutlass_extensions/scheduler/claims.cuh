// The counter in global memory from which clusters claim their tiles. Zeroed before the launch.
#pragma once

namespace grouped_gemm {

struct alignas(8) Claims {
  // Clusters share an operand in L2 only while they are near each other along the depth. From
  // about this depth on, L2 holds too little of a tile for that, unless they start together.
  static constexpr int kLongDepth = 8192;

  int made;
  int clusters;  // that have started: other kernels, such as NCCL's, may keep some out

  __device__ void join() { atomicAdd(&clusters, 1); }
  __device__ int make() { return atomicAdd(&made, 1); }

  // Waits until each cluster has made one of the claims in the same wave as `claim`. Only speed
  // depends on that, so it gives up after about a quarter of the time of a tile this deep.
  __device__ void await_wave(int claim, int depth) const volatile {
    const int wave = clusters, end = (claim / wave + 1) * wave;
    for (const unsigned began = clock(); made < end; __nanosleep(200)) {
      if (static_cast<unsigned>(clock()) - began > 3u * depth) return;
    }
  }
};

}  // namespace grouped_gemm
