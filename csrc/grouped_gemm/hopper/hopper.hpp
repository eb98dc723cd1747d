// The `hopper` back end, and its fused products. All tensors are on the device and addressable by
// TMA; b may be transposed unless trans_a.
#pragma once

#include "cutlass_extensions/epilogue/activation.hpp"
#include "grouped_gemm/quantized/quantized.hpp"
#include "grouped_gemm/runtime/problem.hpp"

namespace grouped_gemm::hopper {

// Each element type compiles in a file of its own, in parallel.
template <DType dtype>
struct Products {
  // A gather needs trans_a.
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
  // An fp32 out may hold the sums of several splits of the depth side by side, each in whole tiles.
  static void gmm(const Problem& problem, const Gather& gather, const QuantizedProduct& product,
                  int splits);
};

// The operands of a product on the FP8 MMAs. The problem's a is in the order of fp8::depth_at, and
// its b is not used. Nothing accumulates, and a gather needs an epilogue.
struct Fp8Operands {
  QuantizedWeights weights;
  Stack row_scales;  // [M, 1]; or, with no gather and no derivative, one for each 128 of the depth
  Gather gather;
};

// `dtype` is that of the bias, and of an epilogue's tensors. The functions are as Products's. The
// weights are FP8, or else of four bits, beside rows that have one scale each.
template <DType dtype, bool FourBits>
struct Fp8Products {
  static void gmm(const Problem& problem, const Fp8Operands& operands);
  static void activate(const Problem& problem, const Fp8Operands& operands,
                       const Activation& activation, const Stack& pre, const Stack& row_weights);
};

template <DType dtype>
struct Fp8 {
  static void gmm(const Problem& problem, const Fp8Operands& operands) {
    if (operands.weights.format == Format::kFp8)
      return Fp8Products<dtype, false>::gmm(problem, operands);
    Fp8Products<dtype, true>::gmm(problem, operands);
  }

  template <class... Rest>
  static void activate(const Problem& problem, const Fp8Operands& operands, const Rest&... rest) {
    const bool is_fp8 = operands.weights.format == Format::kFp8;
    (is_fp8 ? Fp8Products<dtype, false>::activate : Fp8Products<dtype, true>::activate)(
        problem, operands, rest...);
  }

  // For FP8 weights.
  static void differentiate(const Problem& problem, const Fp8Operands& operands,
                            const Activation& activation, const Stack& pre,
                            const Stack& row_weights, const Stack& grad_pre, const Stack& scaled);

  // See cutlass_extensions/fp8/cast.cuh. `weight` may be transposed.
  static void cast_rows(const Queue& queue, const Stack& tokens, const Stack& rows,
                        const Stack& values, const Stack& scales, bool gathers, bool keeps_order,
                        UsedRows used, bool is_early);
  static void cast_weight(const Queue& queue, const Stack& weight, const Stack& values,
                          const Stack& scales);
};

}  // namespace grouped_gemm::hopper
