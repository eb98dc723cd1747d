// A dense MLP on sm_90, in one call for each pass: from Python, its launches would cost the host
// more time than a small layer costs the GPU.
#pragma once

#include <cstddef>

#include "cutlass_extensions/epilogue/activation.hpp"
#include "grouped_gemm/problem.hpp"

namespace grouped_gemm::dense_mlp {

// The inputs, or their gradients: x [M, H], up [I or 2I, H], down [N, I] and the biases. H, I and N
// are multiples of 8, and no size is 0. Lines start on 16 bytes, and the weights may be transposed.
// An absent bias is null, as is a gradient that is not wanted.
struct Tensors {
  Stack x, up, down, up_bias, down_bias;
};

struct Layer {
  Tensors inputs;
  Activation activation;
  Stack pre, hidden;  // contiguous; the backward pass reads `hidden` only for down's gradient
  void* scratch;
};

size_t scratch_bytes(int64_t rows, int64_t width);  // for a `pre` of that shape

// Fills pre, hidden and out.
void forward(const Queue& queue, const Layer& layer, const Stack& out);

// grad_pre is a temporary like pre. It may be null if only down's and its bias's are wanted.
void backward(const Queue& queue, const Layer& layer, const Stack& grad, const Stack& grad_pre,
              const Tensors& grads);

}  // namespace grouped_gemm::dense_mlp
