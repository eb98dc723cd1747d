// The vendor's library, cuBLASLt or hipBLASLt: its matmul, and the `blaslt` back end's loop over
// it.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "grouped_gemm/runtime/problem.hpp"

namespace grouped_gemm::blaslt {

inline constexpr size_t kWorkspaceBytes = 32 << 20;
inline constexpr int kNamed = -2;

// What follows a product: out = scale_out * epilogue(alpha * scale_a * scale_b * product + beta *
// c). Scales are fp32, on the device, and only for FP8. They and the other tensors may be null.
struct Finish {
  int epilogue;  // one of epilogues()
  double alpha, beta;
  Stack scale_a, scale_b, scale_out;
  Stack scale_aux, aux_amax;  // of an FP8 auxiliary output; the second receives its peak, unscaled
};

// A batch of products of a [M, K] and b [K, N], none of them empty. a and b are contiguous along
// either dimension and the others along their rows. Every line starts on 16 bytes.
struct Matmul {
  Stack a, b, c, out;
  Stack bias;  // one row for each matrix: the bias, or the epilogue's bias gradient
  Stack aux;   // the epilogue's auxiliary input or output; a bitmask comes as bytes
  Finish finish;
  bool tf32;
  // An index into algorithms(); or -1 for `preferred` if that is offered, and else the library's
  // choice; or kNamed for `preferred` alone.
  int algorithm = -1;
  std::string preferred;  // an algorithm's name
  int sms = 0;            // how many it should plan to use; 0 for all
  size_t workspace_bytes = kWorkspaceBytes;
};

std::string library();                   // its name and version
std::map<std::string, int> epilogues();  // those that it has

// Both throw std::invalid_argument if the library cannot do it.
void matmul(const Queue& queue, const Matmul& matmul, const Stack& workspace);
std::vector<std::string> algorithms(const Queue& queue, const Matmul& matmul);

// One matmul for each expert, over a few streams. The sizes are on the host and checked. A scale
// has a row for each expert. The streams share a scratch of kWorkspaceBytes.
void gmm(const Problem& problem, const Finish& finish);

}  // namespace grouped_gemm::blaslt
