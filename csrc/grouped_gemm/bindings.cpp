// The Python module. It never sees torch: a tensor arrives as (address, type, shape, strides).
#include "grouped_gemm/blaslt.hpp"
#include "grouped_gemm/casters.hpp"
#include "grouped_gemm/cutlass.hpp"
#include "grouped_gemm/grouped_mm.hpp"
#include "grouped_gemm/hopper.hpp"
#include "grouped_gemm/platform.hpp"
#include "routing/routing.hpp"

namespace py = pybind11;

namespace grouped_gemm {
namespace {

// Binds a function that works on a device, which Python has made torch's current one.
template <class Result, class Where, class... Rest>
void bind(py::module_& module, const std::string& name, Result (*function)(const Where&, Rest...)) {
  module.def(name.c_str(), [function](const Where& where, Rest... rest) {
    // A launch blocks when the GPU's queue is full, and other threads should run meanwhile.
    const py::gil_scoped_release unlocked;
    // A new thread, such as autograd's, may have no context yet.
    check(GPU_CALL(SetDevice)(where.device), "selecting the device");
    return function(where, rest...);
  });
}

template <DType dtype>
void bind_hopper(py::module_ module) {
  bind(module, "gmm", hopper::Products<dtype>::gmm);
  bind(module, "activate", hopper::Products<dtype>::activate);
  bind(module, "differentiate", hopper::Products<dtype>::differentiate);
}

}  // namespace
}  // namespace grouped_gemm

PYBIND11_MODULE(_grouped_gemm_kernels, module) {
  using namespace grouped_gemm;
  module.def("set_torch_library", set_torch_library);
  bind(module, "blaslt_gmm", blaslt::gmm);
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
  bind(module, "cutlass_gmm", sm80::gmm);
  module.def("cutlass_scratch_bytes", [](int experts, int columns, bool trans_a) {
    return sm80::ProblemList(experts, columns, trans_a).bytes();
  });
  bind(module, "grouped_mm_find_ends", grouped_mm::find_ends);
  bind(module, "grouped_mm_zero_gaps", grouped_mm::zero_gaps);
#endif
#ifdef GROUPED_GEMM_HOPPER
  bind_hopper<DType::kBFloat16>(module.def_submodule("hopper_bf16"));
  bind_hopper<DType::kFloat16>(module.def_submodule("hopper_fp16"));
#endif
#ifdef GROUPED_GEMM_ROUTING
  bind(module, "sort_scratch_bytes", routing::sort_scratch_bytes);
  bind(module, "sort", routing::sort);
  bind(module, "gather", routing::gather);
  bind(module, "combine", routing::combine);
  bind(module, "dots", routing::dots);
#endif
}
