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

template <class F>
void with_products(DType dtype, F f) {
  if (dtype == DType::kBFloat16) return f(hopper::Products<DType::kBFloat16>{});
  f(hopper::Products<DType::kFloat16>{});
}

// What one pass's launches share, and the layout of each tensor and its gradient.
struct Pass {
  const Queue& queue;
  const Layer& layer;
  void* scratch;

  bool gated() const { return layer.activation.gate != Gate::kNone; }
  int64_t width() const { return layer.intermediate * (1 + gated()); }

  Stack matrix(void* data, int64_t rows, int64_t columns, bool transposed = false) const {
    if (!data) return {};
    if (transposed) return matrix(data, columns, rows).transposed();
    return {data, layer.dtype, 1, rows, columns, 0, columns, 1};
  }
  Stack bias(void* data, int64_t columns) const {
    return data ? Stack{data, layer.dtype, 1, 1, columns, 0, 0, 1} : Stack{};
  }
  Stack x(void* data) const { return matrix(data, layer.rows, layer.depth); }
  Stack pre(void* data) const { return matrix(data, layer.rows, width()); }
  Stack hidden(void* data) const { return matrix(data, layer.rows, layer.intermediate); }
  Stack out(void* data) const { return matrix(data, layer.rows, layer.outputs); }
  Stack up(void* data) const { return matrix(data, width(), layer.depth, layer.up_transposed); }
  Stack down(void* data) const {
    return matrix(data, layer.outputs, layer.intermediate, layer.down_transposed);
  }
  Stack up_bias(void* data) const { return bias(data, width()); }
  Stack down_bias(void* data) const { return bias(data, layer.outputs); }

  Problem one_group(const Stack& a, const Stack& b, const Stack& bias, const Stack& out) const {
    return {queue, a, b, {}, bias, out, false, false, false, scratch};
  }

  // out = a @ b + bias, unless out is null.
  void multiply(const Stack& a, const Stack& b, const Stack& out, const Stack& bias = {}) const {
    if (!out.data) return;
    if (out.column_stride != 1) return multiply(b.transposed(), a.transposed(), out.transposed());
    static const int plain = blaslt::epilogues().at("DEFAULT");
    static const int biased = blaslt::epilogues().at("BIAS");
    const blaslt::Finish finish{bias.data ? biased : plain, 1, 0};
    blaslt::matmul(queue, {a, b, {}, out, bias, {}, finish, false}, {scratch});
  }

  // Fills grad_pre, and returns a matrix that has its column sums.
  Stack through_down(const Stack& grad, const Stack& down, const Stack& pre,
                     const Stack& grad_pre) const {
    Stack sums = partial_sums(layer.rows, layer.intermediate, gated());
    sums.data = static_cast<char*>(scratch) + kCounterBytes;
    const Problem problem = one_group(grad, down, {}, sums);
    with_products(layer.dtype, [&](auto products) {
      if (gated()) {
        products.differentiate(problem, {}, layer.activation, pre, {}, grad_pre, {});
      } else {
        products.differentiate_dense(problem, layer.activation, pre, grad_pre);
      }
    });
    return gated() ? grad_pre : sums;
  }
};

}  // namespace

size_t scratch_bytes(int64_t rows, int64_t intermediate) {
  size_t bytes = blaslt::kWorkspaceBytes;
  for (bool gated : {false, true}) {
    const Stack sums = partial_sums(rows, intermediate, gated);
    bytes = std::max(bytes, kCounterBytes + sums.rows * sums.columns * sizeof(float));
  }
  return bytes;
}

void forward(const Queue& queue, const Layer& layer, const Forward& tensors) {
  const Pass pass{queue, layer, tensors.scratch};
  const auto& [x, up, down, up_bias, down_bias] = tensors.inputs;
  const Stack hidden = pass.hidden(tensors.hidden);
  const Problem problem =
      pass.one_group(pass.x(x), pass.up(up).transposed(), pass.up_bias(up_bias), hidden);
  with_products(layer.dtype, [&](auto products) {
    products.activate(problem, {}, layer.activation, pass.pre(tensors.pre), {});
  });
  pass.multiply(hidden, pass.down(down).transposed(), pass.out(tensors.out),
                pass.down_bias(down_bias));
}

void backward(const Queue& queue, const Layer& layer, const Backward& tensors) {
  const Pass pass{queue, layer, tensors.scratch};
  const Inputs& grads = tensors.grads;
  const Stack grad = pass.out(tensors.grad), grad_pre = pass.pre(tensors.grad_pre);
  if (grads.down_bias) hopper::column_sums(queue, grad, pass.down_bias(grads.down_bias));
  pass.multiply(grad.transposed(), pass.hidden(tensors.hidden), pass.down(grads.down));
  if (!grad_pre.data) return;

  const Stack parts =
      pass.through_down(grad, pass.down(tensors.down), pass.pre(tensors.pre), grad_pre);
  if (grads.up_bias) hopper::column_sums(queue, parts, pass.up_bias(grads.up_bias));
  pass.multiply(grad_pre, pass.up(tensors.up), pass.x(grads.x));
  pass.multiply(grad_pre.transposed(), pass.x(tensors.x), pass.up(grads.up));
}

}  // namespace grouped_gemm::dense_mlp
