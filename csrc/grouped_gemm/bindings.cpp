// The Python module. It never sees torch: a tensor arrives as (address, type, shape, strides).
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <tuple>
#include <vector>

#include "grouped_gemm/blaslt.hpp"
#include "grouped_gemm/cutlass.hpp"
#include "grouped_gemm/grouped_mm.hpp"
#include "grouped_gemm/hopper.hpp"
#include "grouped_gemm/platform.hpp"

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
         const Tensor& out, bool trans_a, bool accumulate, bool tf32, uintptr_t scratch, int device,
         uintptr_t stream) {
  // A new thread, such as autograd's, may have no context yet.
  check(GPU_CALL(SetDevice)(device), "selecting the device");
  Gmm({to_stack(a), to_stack(b), to_stack(sizes), bias ? to_stack(*bias) : Stack{}, to_stack(out),
       trans_a, accumulate, tf32, reinterpret_cast<void*>(scratch), device,
       reinterpret_cast<void*>(stream)});
}

}  // namespace
}  // namespace grouped_gemm

PYBIND11_MODULE(_grouped_gemm_kernels, module) {
  using namespace grouped_gemm;
  // A launch blocks when the GPU's queue is full, and other threads should run meanwhile.
  const py::call_guard<py::gil_scoped_release> unlocked;
  module.def("set_torch_library", set_torch_library);
  module.def("blaslt_gmm", run<blaslt::gmm>, unlocked);
  module.attr("blaslt_scratch_bytes") = blaslt::kScratchBytes;

#ifdef __HIP_PLATFORM_AMD__
  module.attr("platform") = "rocm";
  module.attr("toolkit") = py::make_tuple(HIP_VERSION_MAJOR, HIP_VERSION_MINOR);
#else
  module.attr("platform") = "cuda";
  module.attr("toolkit") = py::make_tuple(CUDART_VERSION / 1000, CUDART_VERSION / 10 % 100);
  module.def("driver", [] {
    int version = 0;  // stays so without a driver
    cudaDriverGetVersion(&version);
    return py::make_tuple(version / 1000, version / 10 % 100);
  });
#endif
  module.attr("architectures") = py::str(GROUPED_GEMM_ARCHITECTURES).attr("split")();

#ifdef GROUPED_GEMM_SM80
  module.def("cutlass_gmm", run<sm80::gmm>, unlocked);
  module.def("cutlass_scratch_bytes", [](int experts, int columns, bool trans_a) {
    return sm80::ProblemList(experts, columns, trans_a).bytes();
  });
  module.def("grouped_mm_find_ends", run<grouped_mm::find_ends>, unlocked);
  module.def("grouped_mm_zero_gaps", run<grouped_mm::zero_gaps>, unlocked);
#endif
#ifdef GROUPED_GEMM_HOPPER
  module.def("hopper_gmm", run<hopper::gmm>, unlocked);
#endif
}
