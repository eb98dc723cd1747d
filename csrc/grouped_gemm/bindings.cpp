// The Python module. It never sees torch: a tensor arrives as (address, type, shape, strides).
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <tuple>
#include <vector>

#include "grouped_gemm/hopper.hpp"
#include "grouped_gemm/runtime.hpp"

namespace py = pybind11;

namespace grouped_gemm {
namespace {

using Tensor = std::tuple<uintptr_t, int, std::vector<int64_t>, std::vector<int64_t>>;

Stack to_stack(const Tensor& tensor) {
  const auto& [address, dtype, shape, strides] = tensor;
  auto from_end = [](const std::vector<int64_t>& values, size_t i, int64_t missing) {
    return i < values.size() ? values[values.size() - 1 - i] : missing;
  };
  return {reinterpret_cast<void*>(address),
          static_cast<DType>(dtype),
          from_end(shape, 2, 1),
          from_end(shape, 1, 1),
          from_end(shape, 0, 1),
          from_end(strides, 2, 0),
          from_end(strides, 1, 0),
          from_end(strides, 0, 0)};
}

// Every back end is bound with this signature. Python has made `device` torch's current one.
template <void (*Gmm)(const Problem&)>
void run(const Tensor& a, const Tensor& b, const Tensor& sizes, const std::optional<Tensor>& bias,
         const Tensor& out, bool trans_a, bool accumulate, uintptr_t scratch, int device,
         uintptr_t stream) {
  // A new thread, such as autograd's, may have no context yet.
  check(cudaSetDevice(device), "selecting the device");
  Gmm({to_stack(a), to_stack(b), to_stack(sizes), bias ? to_stack(*bias) : Stack{}, to_stack(out),
       trans_a, accumulate, reinterpret_cast<void*>(scratch), device,
       reinterpret_cast<void*>(stream)});
}

}  // namespace
}  // namespace grouped_gemm

PYBIND11_MODULE(_grouped_gemm_kernels, module) {
  using namespace grouped_gemm;
  // A launch blocks when the GPU's queue is full, and other threads should run meanwhile.
  const py::call_guard<py::gil_scoped_release> unlocked;
#ifdef GROUPED_GEMM_HOPPER
  module.def("hopper_gmm", run<hopper::gmm>, unlocked);
#endif
}
