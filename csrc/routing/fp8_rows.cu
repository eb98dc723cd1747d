// A thread takes one run of a row that has arrived in e4m3.
#include "cutlass_extensions/fp8/recipe.hpp"
#include "routing/portable.cuh"
#include "routing/routing.hpp"

namespace grouped_gemm::routing {
namespace {

using fp8::kRun;

template <class T>
struct alignas(16) Run {
  T values[kRun];
};

// Calls f(row, column, run). Past a row's end a run has zeros.
template <class F>
__device__ void each_run(const Stack& a, UsedRows used, F f) {
  const int runs = divide_up(a.columns, kRun);
  follow_earlier_kernels();
  for (int64_t i = first_item(); i < used.count(a.rows) * runs; i += item_stride()) {
    const int64_t index = i / runs, row = used[index];
    const int column = (i - index * runs) * kRun;
    const uint8_t* from = static_cast<const uint8_t*>(a.data) + row * a.row_stride + column;
    Run<uint8_t> run = {};
    if (column + kRun <= a.columns) {
      run = *reinterpret_cast<const Run<uint8_t>*>(from);
    } else {
#pragma unroll
      for (int j = 0; j < kRun; ++j) run.values[j] = column + j < a.columns ? from[j] : 0;
    }
    f(row, column, run);
  }
}

// Its bits, moved to their places in an fp16, are the same number over 256.
__device__ float decode(unsigned byte) {
  const float value = __ushort_as_half((byte & 0x80) << 8 | (byte & 0x7f) << 7);
  return (byte & 0x7f) == 0x7f ? __uint_as_float(0x7fffffff) : 256 * value;
}

template <class Element>
__global__ void widen_runs(const Stack a, const Stack scales, const Stack out, UsedRows used) {
  each_run(a, used, [&](int64_t row, int column, const Run<uint8_t>& run) {
    const int span = scales.columns > 1 ? column / fp8::kBlock : 0;
    const float scale = static_cast<const float*>(scales.data)[row * scales.columns + span];
    Run<Element> wide;
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      wide.values[j] = static_cast<Element>(scale * decode(run.values[j]));
    }
    Element* to = static_cast<Element*>(out.data) + row * out.columns + column;
    if (out.columns % kRun == 0) {
      *reinterpret_cast<Run<Element>*>(to) = wide;
      return;
    }
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      if (column + j < out.columns) to[j] = wide.values[j];
    }
  });
}

__global__ void order_runs(const Stack a, const Stack out, UsedRows used) {
  each_run(a, used, [&](int64_t row, int column, const Run<uint8_t>& run) {
    Run<uint8_t> ordered;
#pragma unroll
    for (int j = 0; j < kRun; ++j) ordered.values[j] = run.values[fp8::depth_at(j)];
    static_cast<Run<uint8_t>*>(out.data)[(row * out.columns + column) / kRun] = ordered;
  });
}

int64_t runs_of(const Stack& a, UsedRows used, const Queue& queue) {
  return items_within(used, a.rows * divide_up(a.columns, kRun), queue);
}

}  // namespace

void widen_rows(const Queue& queue, const Stack& a, const Stack& scales, const Stack& out,
                UsedRows used) {
  const auto kernel = out.dtype == DType::kBFloat16 ? widen_runs<BFloat16> : widen_runs<__half>;
  launch_early(kernel, runs_of(a, used, queue), queue, a, scales, out, used);
}

void order_rows(const Queue& queue, const Stack& a, const Stack& out, UsedRows used) {
  launch_early(order_runs, runs_of(a, used, queue), queue, a, out, used);
}

}  // namespace grouped_gemm::routing
