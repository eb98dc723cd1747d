// Products over quantised weights by the warp-level kernel, for sm_80 and newer.
#pragma once

#include <optional>

#include "cutlass_extensions/epilogue/activation.hpp"
#include "cutlass_extensions/epilogue/ending.hpp"
#include "cutlass_extensions/quantized/weights.hpp"
#include "grouped_gemm/runtime/problem.hpp"

namespace grouped_gemm {

// out = row_weights * activation(a @ weights^T + bias). The problem's b is not used, and nothing
// accumulates. a is aligned. The halves of a gate are whole strips. pre and row_weights are
// contiguous or null, and come only with an activation.
struct QuantizedProduct {
  QuantizedWeights weights;
  std::optional<Activation> activation;
  Stack pre, row_weights;
  bool may_split;  // the depth, for which a row's bits would depend on the number of rows
  Ending ending;   // needs an output of the inputs' type
};

namespace sm80 {

// Each element type compiles in a file of its own, in parallel.
template <DType dtype>
struct Quantized {
  // out is contiguous.
  static void gmm(const Problem& problem, const Gather& gather, const QuantizedProduct& product);

  // Fills the contiguous out [matrices, 16 * strips, depth] from depth `start` on. Both are whole
  // pieces.
  static void dequantize(const Queue& queue, const QuantizedWeights& weights, int start,
                         const Stack& out);
};

}  // namespace sm80
}  // namespace grouped_gemm
