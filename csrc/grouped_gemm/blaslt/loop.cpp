// The `blaslt` back end: one matmul for each expert. Small ones are dealt over a few streams.
#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "grouped_gemm/blaslt/plan.hpp"
#include "grouped_gemm/blaslt/quirks.hpp"
#include "grouped_gemm/blaslt/worker.hpp"

namespace grouped_gemm::blaslt {
namespace {

using blaslt::check;
using grouped_gemm::check;

constexpr int kStreams = 4;
// A call costs the host more time than a small expert costs the GPU. From this many experts on,
// each lane therefore makes its calls from a thread of its own.
constexpr size_t kThreadedExperts = 16;
// From this many FLOPs on average, experts run in turn on the caller's stream: the library's large
// kernels each plan for the whole GPU, and slow each other down. To fill the GPU with a smaller
// expert it takes small, slow tiles, so many of those are each planned for half of the SMs.
constexpr double kLargeExpert = 12e9;
constexpr size_t kLaneBytes = kWorkspaceBytes / kStreams;

// A stream, with all that it needs to run matmuls. hipBLASLt wants a handle for each stream.
struct Lane {
  Lane() {
    check(GPU_CALL(StreamCreateWithFlags)(&stream, GPU(StreamNonBlocking)), "creating a stream");
  }

  void run(const Matmul& matmul, void* workspace) {
    planner.plan(matmul).run(matmul, workspace, stream);
  }

  GPU(Stream_t) stream;
  Planner planner;
  Worker worker;
};

class Device {
 public:
  Device() {
    check(GPU_CALL(EventCreateWithFlags)(&event_, GPU(EventDisableTiming)), "creating an event");
  }

  // Deals the matmuls over the lanes, forked from the caller's stream and joined to it.
  void run(const std::vector<Matmul>& matmuls, const Problem& problem) {
    std::lock_guard lock(mutex_);
    const auto caller = static_cast<GPU(Stream_t)>(problem.stream);
    const int used = std::min<size_t>(kStreams, matmuls.size());
    for (int i = 0; i < used; ++i) order(caller, lanes_[i].stream);

    std::future<void> enqueued[kStreams];
    for (int i = used - 1; i >= 0; --i) {
      std::packaged_task<void()> task([&, i] {
        use_device(problem.device);
        void* workspace = static_cast<char*>(problem.scratch) + i * kLaneBytes;
        for (size_t j = i; j < matmuls.size(); j += used) lanes_[i].run(matmuls[j], workspace);
      });
      if (i > 0 && matmuls.size() >= kThreadedExperts) {
        enqueued[i] = lanes_[i].worker.start(std::move(task));
      } else {
        enqueued[i] = task.get_future();
        task();
      }
    }

    // Errors are thrown only after the join, since torch will reuse the memory that lanes work in.
    for (int i = 0; i < used; ++i) enqueued[i].wait();
    for (int i = 0; i < used; ++i) order(lanes_[i].stream, caller);
    for (int i = 0; i < used; ++i) enqueued[i].get();
  }

 private:
  void order(GPU(Stream_t) first, GPU(Stream_t) second) {
    check(GPU_CALL(EventRecord)(event_, first), "recording an event");
    check(GPU_CALL(StreamWaitEvent)(second, event_, 0), "waiting for an event");
  }

  std::mutex mutex_;
  GPU(Event_t) event_;
  Lane lanes_[kStreams];
};

Device& device_of(const Problem& problem) {
  static std::mutex mutex;
  // Never destroyed: by the time of exit, the library may be gone.
  static auto& devices = *new std::map<int, Device>;
  std::lock_guard lock(mutex);
  return devices[problem.device];
}

// The lanes' streams have the whole GPU, so they would escape a green context.
bool may_use_lanes(const Queue& queue) {
#ifndef __HIP_PLATFORM_AMD__
  int capability = 0;
  check(cudaDeviceGetAttribute(&capability, cudaDevAttrComputeCapabilityMajor, queue.device),
        "reading the compute capability");
  if (!streams_may_overlap(capability, BLAS_CALL(LtGetVersion)())) return false;
#endif
  return queue.sms == count_sms(queue.device);
}

void zero(const Stack& matrix, const Problem& problem) {
  if (matrix.empty() || problem.accumulate) return;
  const size_t width = matrix.columns * size_of(matrix.dtype);
  const size_t pitch = matrix.rows == 1 ? width : matrix.row_stride * size_of(matrix.dtype);
  check(GPU_CALL(Memset2DAsync)(matrix.data, pitch, 0, width, matrix.rows,
                                static_cast<GPU(Stream_t)>(problem.stream)),
        "zeroing the output");
}

}  // namespace

void gmm(const Problem& problem, const Finish& finish) {
  std::vector<Matmul> matmuls;
  int64_t start = 0;
  for (int group = 0; group < problem.groups(); ++group) {
    const int64_t size = problem.group_sizes()[group];
    const auto [a, b, out, _] = problem.product(group, start, size);
    start += size;
    if (size == 0) {
      zero(out, problem);
      continue;
    }
    auto row = [&](const Stack& x) { return x.data ? x.row_range(group, 1) : Stack{}; };
    const Finish own{finish.epilogue,     finish.alpha,        finish.beta,
                     row(finish.scale_a), row(finish.scale_b), row(finish.scale_out)};
    matmuls.push_back(
        {a, b, problem.accumulate ? out : Stack{}, out, row(problem.bias), {}, own, problem.tf32});
  }
  if (!problem.trans_a) zero(problem.out.row_range(start, problem.out.rows - start), problem);

  const double flops = 2.0 * start * problem.a.columns * problem.b.columns;
  if (flops >= kLargeExpert * matmuls.size() || !may_use_lanes(problem)) {
    for (const Matmul& each : matmuls) matmul(problem, each, {problem.scratch});
    return;
  }
  const int sms = matmuls.size() >= kThreadedExperts ? count_sms(problem.device) / 2 : 0;
  for (Matmul& each : matmuls) each.sms = sms, each.workspace_bytes = kLaneBytes;
  device_of(problem).run(matmuls, problem);
}

}  // namespace grouped_gemm::blaslt
