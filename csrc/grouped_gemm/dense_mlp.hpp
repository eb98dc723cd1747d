// A dense MLP on sm_90, in one call for each pass: from Python, its launches would cost the host
// more time than a small layer costs the GPU. For the same reason, tensors come as bare addresses.
#pragma once

#include <cstddef>

#include "cutlass_extensions/epilogue/activation.hpp"
#include "grouped_gemm/problem.hpp"

namespace grouped_gemm::dense_mlp {

// x is [rows, depth], up [I or 2I, depth] and down [outputs, I]. No size is 0, and all but `rows`
// are multiples of 8. Every tensor starts on 16 bytes and is contiguous, or a weight's transpose
// is. A gradient has its input's layout.
struct Layer {
  DType dtype;
  int64_t rows, depth, outputs, intermediate;
  bool up_transposed, down_transposed;
  Activation activation;
};

// The inputs, or their gradients. An absent bias is null, as is a gradient that is not wanted.
struct Inputs {
  void *x, *up, *down, *up_bias, *down_bias;
};

struct Forward {
  Inputs inputs;
  void *out, *pre, *hidden, *scratch;
};

struct Backward {
  Inputs grads;
  void *x, *up, *down, *grad, *pre;
  void* hidden;    // read only for down's gradient
  void* grad_pre;  // a temporary like pre; may be null if only down's and its bias's are wanted
  void* scratch;
};

size_t scratch_bytes(int64_t rows, int64_t intermediate);

void forward(const Queue& queue, const Layer& layer, const Forward& tensors);
void backward(const Queue& queue, const Layer& layer, const Backward& tensors);

}  // namespace grouped_gemm::dense_mlp
