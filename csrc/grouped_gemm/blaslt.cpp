#include "grouped_gemm/blaslt.hpp"

#include <map>
#include <mutex>

#include "grouped_gemm/blaslt_plan.hpp"
#include "grouped_gemm/lru_cache.hpp"

namespace grouped_gemm::blaslt {
namespace {

using blaslt::check;
using grouped_gemm::check;

constexpr size_t kMaxPlans = 8192;

// hipBLASLt wants a handle for each stream.
struct Lane {
  GPU(Stream_t) stream;
  BLAS(LtHandle_t) handle;
};

struct Device {
  Device() {
    check(GPU_CALL(EventCreateWithFlags)(&event, GPU(EventDisableTiming)), "creating an event");
    for (Lane& lane : lanes) {
      check(GPU_CALL(StreamCreateWithFlags)(&lane.stream, GPU(StreamNonBlocking)),
            "creating a stream");
      check(BLAS_CALL(LtCreate)(&lane.handle), "creating a handle");
    }
  }

  void order(GPU(Stream_t) first, GPU(Stream_t) second) {
    check(GPU_CALL(EventRecord)(event, first), "recording an event");
    check(GPU_CALL(StreamWaitEvent)(second, event, 0), "waiting for an event");
  }

  std::mutex mutex;  // held while one product is enqueued
  GPU(Event_t) event;
  Lane lanes[kStreams];
  LruCache<decltype(Matmul{}.key()), Plan> plans{kMaxPlans};
};

Device& device_of(const Problem& problem) {
  static std::mutex mutex;
  // Never destroyed: by the time of exit, the library may be gone.
  static auto& devices = *new std::map<int, Device>;
  std::lock_guard lock(mutex);
  return devices[problem.device];
}

void zero(const Stack& matrix, GPU(Stream_t) stream) {
  if (matrix.empty()) return;
  const size_t width = matrix.columns * size_of(matrix.dtype);
  const size_t pitch = matrix.rows == 1 ? width : matrix.row_stride * size_of(matrix.dtype);
  check(GPU_CALL(Memset2DAsync)(matrix.data, pitch, 0, width, matrix.rows, stream),
        "zeroing the output");
}

}  // namespace

void gmm(const Problem& problem) {
  const Stack& out = problem.out;
  const auto stream = static_cast<GPU(Stream_t)>(problem.stream);
  Device& device = device_of(problem);
  std::lock_guard lock(device.mutex);

  int launched = 0;
  auto launch = [&](const Matmul& matmul) {
    const int index = launched % kStreams;
    const Lane& lane = device.lanes[index];
    if (launched++ < kStreams) device.order(stream, lane.stream);
    auto make = [&] { return Plan(lane.handle, matmul, kWorkspaceBytes); };
    void* workspace = static_cast<char*>(problem.scratch) + index * kWorkspaceBytes;
    device.plans.get(matmul.key(), make).run(lane.handle, matmul, workspace, lane.stream);
  };
  auto join = [&] {
    for (int i = 0; i < launched && i < kStreams; ++i) device.order(device.lanes[i].stream, stream);
  };

  try {
    int64_t start = 0;
    for (int64_t group = 0; group < problem.groups(); ++group) {
      const int64_t size = static_cast<const int64_t*>(problem.sizes.data)[group];
      const GroupProduct product = problem.product(group, start, size);
      if (size > 0) {
        launch({product.a, product.b, product.out, product.bias, problem.accumulate, problem.tf32});
      } else if (!problem.accumulate) {
        zero(product.out, stream);
      }
      start += size;
    }
    if (!problem.trans_a && !problem.accumulate)
      zero(out.row_range(start, out.rows - start), stream);
  } catch (...) {
    join();  // torch is about to reuse the memory that the lanes are working in
    throw;
  }
  join();
}

}  // namespace grouped_gemm::blaslt
