// A single matmul, on the caller's stream.
#include <mutex>

#include "grouped_gemm/blaslt/plan.hpp"
#include "grouped_gemm/blaslt/quirks.hpp"

namespace grouped_gemm::blaslt {
namespace {

struct SharedPlanner {
  std::mutex mutex;  // its own, since a launch that blocks must not hold up other devices
  Planner planner;
};

SharedPlanner& planner_of(const Queue& queue) {
  static std::mutex mutex;
  // hipBLASLt wants a handle for each stream. Never destroyed: at exit, the library may be gone.
  static auto& planners = *new std::map<std::pair<int, void*>, SharedPlanner>;
  std::lock_guard lock(mutex);
  return planners[{queue.device, kHip ? queue.stream : nullptr}];
}

template <class F>
auto with_plan(const Queue& queue, const Matmul& matmul, F f) {
  SharedPlanner& shared = planner_of(queue);
  std::lock_guard lock(shared.mutex);
  return f(shared.planner.plan(matmul));
}

int64_t parts(const Matmul& matmul) { return splits_batch(kHip, matmul) ? matmul.out.count : 1; }

Matmul part(Matmul matmul, int64_t index) {
  if (parts(matmul) == 1) return matmul;
  for (auto* x : {&matmul.a, &matmul.b, &matmul.c, &matmul.out, &matmul.bias, &matmul.aux}) {
    *x = x->matrix(index);
  }
  return matmul;
}

}  // namespace

void matmul(const Queue& queue, const Matmul& whole, const Stack& workspace) {
  for (int64_t index = 0; index < parts(whole); ++index) {
    const Matmul matmul = part(whole, index);
    with_plan(queue, matmul, [&](Plan& plan) {
      plan.run(matmul, workspace.data, static_cast<GPU(Stream_t)>(queue.stream));
    });
  }
}

std::vector<std::string> algorithms(const Queue& queue, const Matmul& whole) {
  const Matmul matmul = part(whole, 0);
  return with_plan(queue, matmul, [&](Plan& plan) {
    std::vector<std::string> names;
    for (const auto& algorithm : plan.algorithms(matmul, Plan::kMostAlgorithms)) {
      names.push_back(plan.name(algorithm));
    }
    return names;
  });
}

}  // namespace grouped_gemm::blaslt
