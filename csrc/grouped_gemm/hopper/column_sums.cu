// A cluster sums one strip of columns. Its blocks share the rows, and join their sums
// through shared memory, so that a tall matrix fills the GPU with no scratch and no atomics.
#include <cooperative_groups.h>

#include "grouped_gemm/hopper/column_sums.hpp"
#include "grouped_gemm/runtime/element.hpp"
#include "grouped_gemm/runtime/platform.hpp"

namespace grouped_gemm::hopper {
namespace {

constexpr int kThreads = 512, kWarps = kThreads / 32;
constexpr int kLoadsInFlight = 8, kLargestCluster = 8, kFewestLanes = 4;
constexpr int kEnoughBlocks = 128;  // about one for each SM

template <class In>
constexpr int kPerLane = 16 / sizeof(In);

// A strip is as wide as `lanes` vectors.
template <class In, class Out>
__global__ void __launch_bounds__(kThreads, 2) sum_columns(Stack matrix, int lanes, Out* out) {
  const auto cluster = cooperative_groups::this_cluster();
  const int blocks = cluster.num_blocks(), rank = cluster.block_rank();
  const int strip = lanes * kPerLane<In>, first = blockIdx.x / blocks * strip;
  const int in_strip = threadIdx.x % lanes * kPerLane<In>;
  const In* column = static_cast<const In*>(matrix.data) + first + in_strip;
  const int64_t rows = first + in_strip < matrix.columns ? matrix.rows : 0;

  float sums[kPerLane<In>] = {};
  const int step = blocks * kThreads / lanes;
  for (int64_t row = (rank * kThreads + threadIdx.x) / lanes; row < rows;) {
    uint4 loaded[kLoadsInFlight] = {};
#pragma unroll
    for (uint4& vector : loaded) {
      if (row < rows) vector = *reinterpret_cast<const uint4*>(column + row * matrix.row_stride);
      row += step;
    }
#pragma unroll
    for (const uint4& vector : loaded) {
      In values[kPerLane<In>];
      memcpy(values, &vector, sizeof(vector));
#pragma unroll
      for (int i = 0; i < kPerLane<In>; ++i) sums[i] += static_cast<float>(values[i]);
    }
  }

  __shared__ float by_warp[kWarps][32 * kPerLane<In>];
#pragma unroll
  for (int i = 0; i < kPerLane<In>; ++i) {
    for (int distance = lanes; distance < 32; distance *= 2) {
      sums[i] += __shfl_xor_sync(~0u, sums[i], distance);
    }
    if (threadIdx.x % 32 < lanes) by_warp[threadIdx.x / 32][in_strip + i] = sums[i];
  }
  cluster.sync();

  if (rank == 0 && threadIdx.x < strip && first + threadIdx.x < matrix.columns) {
    float total = 0;
    for (int block = 0; block < blocks; ++block) {
      const auto* theirs = cluster.map_shared_rank(by_warp, block);
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) total += theirs[warp][threadIdx.x];
    }
    out[first + threadIdx.x] = static_cast<Out>(total);
  }
  cluster.sync();  // a block's shared memory goes with it
}

template <class In, class Out>
void launch(const Queue& queue, const Stack& matrix, const Stack& out) {
  const int vectors = matrix.columns / kPerLane<In>;
  // Wide strips read best. Rows are shared out, and then strips narrowed, only to fill the GPU.
  unsigned blocks = 1, lanes = 32;
  while (divide_up(vectors, lanes) * blocks < kEnoughBlocks && lanes > kFewestLanes &&
         matrix.rows > blocks * kThreads / lanes * kLoadsInFlight) {
    if (blocks < kLargestCluster) {
      blocks *= 2;
    } else {
      lanes /= 2;
    }
  }
  cudaLaunchAttribute cluster;
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {blocks, 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(divide_up(vectors, lanes) * blocks);
  config.blockDim = dim3(kThreads);
  config.stream = static_cast<cudaStream_t>(queue.stream);
  config.attrs = &cluster;
  config.numAttrs = 1;
  check(
      cudaLaunchKernelEx(&config, sum_columns<In, Out>, matrix, lanes, static_cast<Out*>(out.data)),
      "summing a bias gradient");
}

template <DType dtype>
void launch_for(const Queue& queue, const Stack& matrix, const Stack& out) {
  using Out = ElementOf<dtype>;
  (matrix.dtype == dtype ? launch<Out, Out> : launch<float, Out>)(queue, matrix, out);
}

}  // namespace

void column_sums(const Queue& queue, const Stack& matrix, const Stack& out) {
  const bool bf16 = out.dtype == DType::kBFloat16;
  (bf16 ? launch_for<DType::kBFloat16> : launch_for<DType::kFloat16>)(queue, matrix, out);
}

}  // namespace grouped_gemm::hopper
