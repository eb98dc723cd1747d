// The `hopper` back end, and its fused products. All tensors are on the device and addressable by
// TMA; b may be transposed unless trans_a. The scratch holds two ints.
#pragma once

#include "cutlass_extensions/epilogue/activation.hpp"
#include "cutlass_extensions/scheduler/tiling.hpp"
#include "grouped_gemm/quantized/quantized.hpp"
#include "grouped_gemm/runtime/problem.hpp"

namespace grouped_gemm::hopper {

inline Extents extents_of(const Problem& problem, int rows, int features) {
  return {static_cast<int>(problem.groups()), rows, features, static_cast<int>(problem.a.columns),
          problem.accumulate};
}

// Each element type compiles in a file of its own, in parallel.
template <DType dtype>
struct Products {
  // A gather needs trans_a, and an output of the inputs' type.
  static void gmm(const Problem& problem, const Gather& gather);

  // out [M, I] = row_weights * activation(pre), with pre = a @ b + bias. Null tensors are left out.
  // These and the next function's tensors are contiguous, with widths that are multiples of 8.
  static void activate(const Problem& problem, const Gather& gather, const Activation& activation,
                       const Stack& pre, const Stack& row_weights);

  // See cutlass_extensions/epilogue/differentiate.cuh. out holds the partial sums.
  // grad_pre may be pre, here and in the next.
  static void differentiate(const Problem& problem, const Gather& gather,
                            const Activation& activation, const Stack& pre,
                            const Stack& row_weights, const Stack& grad_pre, const Stack& scaled);

  // For one group and no gate. See epilogue/differentiate_dense.cuh: `out` is its partial sums.
  static void differentiate_dense(const Problem& problem, const Activation& activation,
                                  const Stack& pre, const Stack& grad_pre);
};

template <DType dtype>
struct Quantized {
  // With an activation, out is as for `activate`. A gather needs one.
  static void gmm(const Problem& problem, const Gather& gather, const QuantizedProduct& product);
};

}  // namespace grouped_gemm::hopper
