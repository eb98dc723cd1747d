// The `blaslt` back end: one cuBLASLt or hipBLASLt call per expert, over a few streams.
#pragma once

#include <cstddef>

#include "grouped_gemm/problem.hpp"

namespace grouped_gemm::blaslt {

inline constexpr int kStreams = 4;
inline constexpr size_t kWorkspaceBytes = 8 << 20;  // for each stream
inline constexpr size_t kScratchBytes = kStreams * kWorkspaceBytes;

// The sizes are on the host and checked. The other tensors are as Matmul needs them.
void gmm(const Problem& problem);

}  // namespace grouped_gemm::blaslt
