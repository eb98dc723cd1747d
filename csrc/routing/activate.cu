// The activation and its derivative as passes of their own, for back ends that cannot fuse them. A
// thread takes 8 of a row's results.
#include "routing/portable.cuh"
#include "routing/routing.hpp"

namespace grouped_gemm::routing {
namespace {

constexpr int kRun = 8, kTeam = kPartFeatures / kRun;
using Run = float[kRun];

// Moves runs of a matrix. With kWhole, every run is one aligned vector.
template <class Element, bool kWhole>
struct Access {
  __device__ static Element* at(const Stack& x, int64_t row, int column) {
    return static_cast<Element*>(x.data) + row * x.row_stride + column;
  }

  __device__ static void load(const Stack& x, int64_t row, int column, int count, Run& to) {
    alignas(16) Element values[kRun];
    const Element* from = at(x, row, column);
    if (kWhole) reinterpret_cast<uint4&>(values) = *reinterpret_cast<const uint4*>(from);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      to[i] = kWhole ? static_cast<float>(values[i]) : i < count ? static_cast<float>(from[i]) : 0;
    }
  }

  __device__ static void store(const Stack& x, int64_t row, int column, int count,
                               const Run& from) {
    alignas(16) Element values[kRun];
    Element* to = at(x, row, column);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      values[i] = static_cast<Element>(from[i]);
      if (!kWhole && i < count) to[i] = values[i];
    }
    if (kWhole) *reinterpret_cast<uint4*>(to) = reinterpret_cast<const uint4&>(values);
  }
};

// The inputs of the results from `feature` on, in a pre-activation or in its gradient.
template <class IO>
struct Inputs {
  Gate gate;
  int64_t row;
  int feature, width;

  __device__ void load(const Stack& pre, Run& x, Run& up) const {
    Run runs[2] = {};
    IO::load(pre, row, column(0), count(0), runs[0]);
    if (gate != Gate::kNone) IO::load(pre, row, column(1), count(1), runs[1]);
    const bool mixed = gate == Gate::kInterleaved;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      x[i] = mixed ? runs[2 * i / kRun][2 * i % kRun] : runs[0][i];
      up[i] = mixed ? runs[2 * i / kRun][2 * i % kRun + 1] : runs[1][i];
    }
  }

  __device__ void store(const Stack& pre, const Run& x, const Run& up) const {
    Run runs[2];
    const bool mixed = gate == Gate::kInterleaved;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      runs[0][i] = mixed ? (i % 2 ? up : x)[i / 2] : x[i];
      runs[1][i] = mixed ? (i % 2 ? up : x)[(kRun + i) / 2] : up[i];
    }
    IO::store(pre, row, column(0), count(0), runs[0]);
    if (gate != Gate::kNone) IO::store(pre, row, column(1), count(1), runs[1]);
  }

  __device__ int column(int run) const {
    if (gate == Gate::kInterleaved) return 2 * feature + run * kRun;
    return feature + (run != (gate == Gate::kUpFirst)) * width;
  }

  __device__ int count(int run) const {
    return gate == Gate::kInterleaved ? 2 * (width - feature) - run * kRun : width - feature;
  }
};

__device__ float weight_of(const Stack& row_weights, int64_t row) {
  return row_weights.data ? static_cast<const float*>(row_weights.data)[row] : 1;
}

template <class IO>
__global__ void __launch_bounds__(kThreads)
    activate_rows(const Activation activation, const Stack pre, const Stack row_weights,
                  const Stack out, const UsedRows used) {
  const int width = out.columns, runs = divide_up(width, kRun);
  for (int64_t i = first_item(); i < used.count(out.rows) * runs; i += item_stride()) {
    const int64_t index = i / runs, row = used[index];
    const int feature = (i - index * runs) * kRun;
    Run x, up, y, unused[2];
    Inputs<IO>{activation.gate, row, feature, width}.load(pre, x, up);
    const float weight = weight_of(row_weights, row);
    activation.specialise([&](const Activation& f) { f.apply(x, up, y, unused[0], unused[1]); });
#pragma unroll
    for (float& value : y) value *= weight;
    IO::store(out, row, feature, width - feature, y);
  }
}

// A team of threads to each part of a row.
template <class IO>
__global__ void __launch_bounds__(kThreads)
    differentiate_rows(const Activation activation, const Derivative on) {
  const int width = on.grad.columns, runs = divide_up(width, kPartFeatures) * kTeam;
  for (int64_t i = first_item(); i < on.used.count(on.grad.rows) * runs; i += item_stride()) {
    const int64_t index = i / runs, row = on.used[index];
    const int feature = (i - index * runs) * kRun;
    float sum = 0;
    if (feature < width) {
      const Inputs<IO> inputs{activation.gate, row, feature, width};
      Run x, up, grad, y, dx, dup;
      inputs.load(on.pre, x, up);
      IO::load(on.grad, row, feature, width - feature, grad);
      const float weight = weight_of(on.row_weights, row);
      activation.specialise([&](const Activation& f) { f.apply(x, up, y, dx, dup); });
#pragma unroll
      for (int e = 0; e < kRun; ++e) {
        sum += grad[e] * y[e];
        y[e] *= weight;
        dx[e] *= weight * grad[e];
        dup[e] *= weight * grad[e];
      }
      inputs.store(on.grad_pre, dx, dup);
      if (on.scaled.data) IO::store(on.scaled, row, feature, width - feature, y);
    }
    if (!on.sums.data) continue;
    sum = team_sum<kTeam>(sum);
    if (feature % kPartFeatures == 0) {
      static_cast<float*>(on.sums.data)[feature / kPartFeatures * on.sums.row_stride + row] = sum;
    }
  }
}

__global__ void add_parts(const Stack parts, const Stack addend, const int* rows, float* out,
                          int64_t count) {
  for (int64_t i = first_item(); i < count; i += item_stride()) {
    const int64_t row = rows ? rows[i] : i;
    float sum = 0;
    if (row >= 0) {
      const float* column = static_cast<const float*>(parts.data) + row;
#pragma unroll 8
      for (int part = 0; part < parts.rows; ++part) sum += column[part * parts.row_stride];
      if (addend.data) sum += static_cast<const float*>(addend.data)[row * addend.row_stride];
    }
    out[i] = sum;
  }
}

// Calls f with the Access for matrices of that many results in a row.
template <class F>
void with_access(std::initializer_list<Stack> matrices, int64_t width, F f) {
  uintptr_t bytes = 2 * width;
  for (const Stack& x : matrices) bytes |= reinterpret_cast<uintptr_t>(x.data) | 2 * x.row_stride;
  auto with_element = [&](auto element) {
    using Element = decltype(element);
    return bytes % 16 ? f(Access<Element, false>{}) : f(Access<Element, true>{});
  };
  matrices.begin()->dtype == DType::kBFloat16 ? with_element(BFloat16{}) : with_element(__half{});
}

}  // namespace

void activate(const Queue& queue, const Activation& activation, const Stack& pre,
              const Stack& row_weights, const Stack& out, UsedRows used) {
  const int64_t items = items_within(used, out.rows * divide_up(out.columns, kRun), queue);
  with_access({pre, out}, out.columns, [&](auto io) {
    launch(activate_rows<decltype(io)>, items, queue, activation, pre, row_weights, out, used);
  });
}

void differentiate(const Queue& queue, const Activation& activation, const Derivative& on) {
  const int64_t items = on.grad.rows * divide_up(on.grad.columns, kPartFeatures) * kTeam;
  with_access({on.grad, on.pre, on.grad_pre, on.scaled}, on.grad.columns, [&](auto io) {
    launch(differentiate_rows<decltype(io)>, items_within(on.used, items, queue), queue, activation,
           on);
  });
}

void sum_parts(const Queue& queue, const Stack& parts, const Stack& addend, const Stack& rows,
               const Stack& out) {
  const int64_t count = out.rows * out.columns;
  launch(add_parts, count, queue, parts, addend, static_cast<const int*>(rows.data),
         static_cast<float*>(out.data), count);
}

}  // namespace grouped_gemm::routing
