// Our kernel runs the two products beside the activation. The plain ones stay with cuBLASLt, which
// fits its tiles to the shape. All run on one stream, and so take the scratch in turn.
// On an H100, the BGRADA epilogue saves at most 13 microseconds over torch's sum, so it is unused.
#include "grouped_gemm/dense_mlp.hpp"

#include <algorithm>

#include "cutlass_extensions/kernel/config.hpp"
#include "cutlass_extensions/scheduler/tiling.hpp"
#include "grouped_gemm/blaslt.hpp"
#include "grouped_gemm/column_sums.hpp"
#include "grouped_gemm/hopper.hpp"

namespace grouped_gemm::dense_mlp {
namespace {

constexpr size_t kCounterBytes = 256;  // our kernel's, in front of its partial sums

// The partial sums that each of the two derivatives writes.
Stack partial_sums(int64_t rows, int64_t intermediate, bool gated) {
  const int64_t parts =
      gated ? divide_up(intermediate, 2 * kSlab) : divide_up(rows, kWidestTile) * kWarpgroupWarps;
  const int64_t columns = gated ? rows : intermediate;
  return {nullptr, DType::kFloat32, 1, parts, columns, 0, columns, 1};
}

Problem one_group(const Queue& queue, const Layer& layer, const Stack& a, const Stack& b,
                  const Stack& bias, const Stack& out) {
  return {queue, a, b, {}, bias, out, false, false, false, layer.scratch};
}

template <class F>
void with_products(DType dtype, F f) {
  if (dtype == DType::kBFloat16) return f(hopper::Products<DType::kBFloat16>{});
  f(hopper::Products<DType::kFloat16>{});
}

// out = a @ b + bias, unless out is null.
void multiply(const Queue& queue, const Layer& layer, const Stack& a, const Stack& b,
              const Stack& out, const Stack& bias = {}) {
  if (!out.data) return;
  if (out.column_stride != 1) {
    return multiply(queue, layer, b.transposed(), a.transposed(), out.transposed());
  }
  static const int plain = blaslt::epilogues().at("DEFAULT");
  static const int biased = blaslt::epilogues().at("BIAS");
  const blaslt::Finish finish{bias.data ? biased : plain, 1, 0};
  blaslt::matmul(queue, {a, b, {}, out, bias, {}, finish, false}, {layer.scratch});
}

// Fills grad_pre, and returns a matrix that has its column sums.
Stack through_down(const Queue& queue, const Layer& layer, const Stack& grad,
                   const Stack& grad_pre) {
  const Stack& down = layer.inputs.down;
  const bool gated = layer.activation.gate != Gate::kNone;
  Stack sums = partial_sums(grad.rows, down.columns, gated);
  sums.data = static_cast<char*>(layer.scratch) + kCounterBytes;
  const Problem problem = one_group(queue, layer, grad, down, {}, sums);
  with_products(grad.dtype, [&](auto products) {
    if (gated) {
      products.differentiate(problem, {}, layer.activation, layer.pre, {}, grad_pre, {});
    } else {
      products.differentiate_dense(problem, layer.activation, layer.pre, grad_pre);
    }
  });
  return gated ? grad_pre : sums;
}

}  // namespace

size_t scratch_bytes(int64_t rows, int64_t width) {
  size_t bytes = blaslt::kWorkspaceBytes;
  for (bool gated : {false, true}) {
    const Stack sums = partial_sums(rows, gated ? width / 2 : width, gated);
    bytes = std::max(bytes, kCounterBytes + sums.rows * sums.columns * sizeof(float));
  }
  return bytes;
}

void forward(const Queue& queue, const Layer& layer, const Stack& out) {
  const auto& [x, up, down, up_bias, down_bias] = layer.inputs;
  const Problem problem = one_group(queue, layer, x, up.transposed(), up_bias, layer.hidden);
  with_products(x.dtype, [&](auto products) {
    products.activate(problem, {}, layer.activation, layer.pre, {});
  });
  multiply(queue, layer, layer.hidden, down.transposed(), out, down_bias);
}

void backward(const Queue& queue, const Layer& layer, const Stack& grad, const Stack& grad_pre,
              const Tensors& grads) {
  if (grads.down_bias.data) hopper::column_sums(queue, grad, grads.down_bias);
  multiply(queue, layer, grad.transposed(), layer.hidden, grads.down);
  if (!grad_pre.data) return;

  const Stack parts = through_down(queue, layer, grad, grad_pre);
  if (grads.up_bias.data) hopper::column_sums(queue, parts, grads.up_bias);
  multiply(queue, layer, grad_pre, layer.inputs.up, grads.x);
  multiply(queue, layer, grad_pre.transposed(), layer.inputs.x, grads.up);
}

}  // namespace grouped_gemm::dense_mlp
