// One matmul of the vendor's library, with its descriptors and its algorithm.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "grouped_gemm/blaslt/blaslt.hpp"
#include "grouped_gemm/blaslt/library.hpp"
#include "grouped_gemm/blaslt/lru_cache.hpp"

namespace grouped_gemm::blaslt {

class Plan {
 public:
  static constexpr int kMostAlgorithms = 256;

  // All that a plan depends on.
  using Key = std::array<int64_t, 11 + 6 * 4>;
  static Key key(const Matmul& matmul);

  Plan(BLAS(LtHandle_t) handle, const Matmul& matmul);
  void run(const Matmul& matmul, void* workspace, GPU(Stream_t) stream);

  // The first `most` that support the matmul, the most promising first.
  std::vector<BLAS(LtMatmulAlgo_t)> algorithms(const Matmul& matmul, int most) const;
  std::string name(const BLAS(LtMatmulAlgo_t) & algorithm) const {
    return algorithm_name(handle_, algorithm);
  }

 private:
  template <class Handle>
  using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, BLAS(Status_t) (*)(Handle)>;
  static Owned<BLAS(LtMatrixLayout_t)> layout(const Stack& matrix);
  static Owned<BLAS(LtMatmulDesc_t)> operation(const Matmul& matmul);
  void point_at(const Matmul& matmul);
  std::optional<BLAS(LtMatmulAlgo_t)> preferred(const Matmul& matmul) const;

  BLAS(LtHandle_t) handle_;
  Owned<BLAS(LtMatmulDesc_t)> operation_;
  Owned<BLAS(LtMatrixLayout_t)> a_, b_, c_, out_;
  BLAS(LtMatmulAlgo_t) algorithm_;
};

// A handle, and the plans that were made with it. Not thread-safe.
class Planner {
 public:
  Plan& plan(const Matmul& matmul) {
    return plans_.get(Plan::key(matmul), [&] { return Plan(handle_, matmul); });
  }

 private:
  static constexpr size_t kPlans = 4096;
  BLAS(LtHandle_t) handle_ = make_handle();
  LruCache<Plan::Key, Plan> plans_{kPlans};
};

}  // namespace grouped_gemm::blaslt
