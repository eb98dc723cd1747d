// The tile counters of a program's products, which must start at zero. They lie side by side, so
// that one memset serves all, or none if an earlier kernel zeroes them in passing.
#pragma once

#include <cstdint>

namespace grouped_gemm {

class Counters {
 public:
  static constexpr int kCount = 32, kBytes = kCount * sizeof(uint64_t);

  explicit Counters(void* memory) : memory_(static_cast<uint64_t*>(memory)) {}

  // Those that the caller's next launch is to zero, or null if some are still unused.
  uint64_t* to_zero() {
    if (!memory_ || left_ > 0) return nullptr;
    left_ = kCount;
    return memory_;
  }

  // Call to_zero first.
  void* take() { return memory_ + --left_; }

 private:
  uint64_t* memory_;
  int left_ = 0;
};

}  // namespace grouped_gemm
