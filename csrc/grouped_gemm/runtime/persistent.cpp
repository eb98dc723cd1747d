#include "grouped_gemm/runtime/persistent.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>

#include "grouped_gemm/runtime/platform.hpp"

namespace grouped_gemm {
namespace {

int resident_clusters(const void* function, const cudaLaunchConfig_t& config, const Queue& queue) {
  static std::mutex mutex;
  static std::map<std::tuple<const void*, int, int, size_t>, int> known;
  const int device = queue.device;
  const int sms = std::max<int>(queue.sms - queue.reserved_sms, config.gridDim.x);
  std::lock_guard lock(mutex);
  int& clusters = known[{function, device, sms, config.dynamicSmemBytes}];
  if (clusters == 0) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, function), "the kernel's attributes");
    int most = 0;  // and not this launch's bytes, since the function's next may need others
    check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
          "the shared-memory query");
    check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               most - attributes.sharedSizeBytes),
          "reserving shared memory");
    int blocks = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, function, config.blockDim.x,
                                                        config.dynamicSmemBytes),
          "the occupancy query");
    int fitting = sms * blocks;
    if (config.numAttrs > 0) {
      check(cudaOccupancyMaxActiveClusters(&fitting, function, &config), "the occupancy query");
    }
    clusters = std::min<int>(fitting, sms * blocks / config.gridDim.x);
  }
  return clusters;
}

// Code from older PTX lacks the wait, also where the GPU has it.
bool can_wait(const void* function, int device) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, int> versions;
  std::lock_guard lock(mutex);
  int& version = versions[{function, device}];
  if (version == 0) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, function), "the kernel's attributes");
    version = attributes.ptxVersion;
  }
  return version >= 90;
}

// `config` has room for one more attribute.
void launch_early(cudaLaunchConfig_t config, const void* function, void** arguments, int device) {
  config.attrs[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  config.attrs[config.numAttrs].val.programmaticStreamSerializationAllowed = 1;
  config.numAttrs += can_wait(function, device);
  check(cudaLaunchKernelExC(&config, function, arguments), "the kernel's launch");
}

}  // namespace

void launch_overlapping(const void* function, unsigned blocks, unsigned threads,
                        size_t shared_bytes, void** arguments, const Queue& queue) {
  cudaLaunchAttribute room;
  const auto stream = static_cast<cudaStream_t>(queue.stream);
  launch_early({dim3(blocks), dim3(threads), shared_bytes, stream, &room, 0}, function, arguments,
               queue.device);
}

void launch_persistent(const PersistentKernel& kernel, const void* params, long long most_tiles,
                       const Problem& problem) {
  if (most_tiles > 1 << 30) throw std::invalid_argument("the product has over 2^30 tiles");
  if (most_tiles == 0) return;

  cudaLaunchAttribute attributes[2];
  attributes[0].id = cudaLaunchAttributeClusterDimension;
  attributes[0].val.clusterDim = {kernel.cluster_size, 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(kernel.cluster_size);
  config.blockDim = dim3(kernel.threads);
  config.dynamicSmemBytes = kernel.shared_bytes;
  config.stream = static_cast<cudaStream_t>(problem.stream);
  config.attrs = attributes;
  config.numAttrs = kernel.cluster_size > 1;  // GPUs before sm_90 have no clusters

  const long long resident = resident_clusters(kernel.function, config, problem);
  config.gridDim.x *= std::min(resident * kernel.waves, most_tiles);
  void* arguments[] = {const_cast<void*>(params)};
  if (kernel.overlaps) return launch_early(config, kernel.function, arguments, problem.device);
  check(cudaLaunchKernelExC(&config, kernel.function, arguments), "the kernel's launch");
}

}  // namespace grouped_gemm
