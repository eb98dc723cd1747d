// The Python module. It never sees torch: a tensor arrives as (address, type, shape, strides).
#include "grouped_gemm/blaslt.hpp"
#include "grouped_gemm/casters.hpp"
#include "grouped_gemm/cutlass.hpp"
#include "grouped_gemm/dense_mlp.hpp"
#include "grouped_gemm/grouped_mm.hpp"
#include "grouped_gemm/hopper.hpp"
#include "grouped_gemm/platform.hpp"
#include "routing/routing.hpp"

namespace py = pybind11;

namespace grouped_gemm {
namespace {

// Binds a function that works on a device, which Python has made torch's current one. Were this
// named `bind`, a function of standard types would silently get std::bind.
template <class Result, class Where, class... Rest>
void expose(py::module_& module, const std::string& name,
            Result (*function)(const Where&, Rest...)) {
  module.def(name.c_str(), [function](const Where& where, Rest... rest) {
    // A launch blocks when the GPU's queue is full, and other threads should run meanwhile.
    const py::gil_scoped_release unlocked;
    use_device(where.device);
    return function(where, rest...);
  });
}

template <DType dtype>
void bind_hopper(py::module_ module) {
  expose(module, "gmm", hopper::Products<dtype>::gmm);
  expose(module, "activate", hopper::Products<dtype>::activate);
  expose(module, "differentiate", hopper::Products<dtype>::differentiate);
  expose(module, "quantized", hopper::Quantized<dtype>::gmm);
}

template <DType dtype>
void bind_quantized(py::module_ module) {
  expose(module, "gmm", sm80::Quantized<dtype>::gmm);
  expose(module, "dequantize", sm80::Quantized<dtype>::dequantize);
}

}  // namespace
}  // namespace grouped_gemm

PYBIND11_MODULE(_grouped_gemm_kernels, module) {
  using namespace grouped_gemm;
  module.def("set_torch_library", set_torch_library);
  expose(module, "blaslt_gmm", blaslt::gmm);
  expose(module, "blaslt_matmul", blaslt::matmul);
  expose(module, "blaslt_algorithms", blaslt::algorithms);
  module.def("blaslt_library", blaslt::library);
  module.attr("blaslt_epilogues") = blaslt::epilogues();
  module.attr("blaslt_workspace_bytes") = blaslt::kWorkspaceBytes;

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
  expose(module, "cutlass_gmm", sm80::gmm);
  module.def("cutlass_scratch_bytes", [](int experts, int columns, bool trans_a) {
    return sm80::ProblemList(experts, columns, trans_a).bytes();
  });
  expose(module, "grouped_mm_find_ends", grouped_mm::find_ends);
  expose(module, "grouped_mm_zero_gaps", grouped_mm::zero_gaps);
  bind_quantized<DType::kBFloat16>(module.def_submodule("quantized_bf16"));
  bind_quantized<DType::kFloat16>(module.def_submodule("quantized_fp16"));
#endif
#ifdef GROUPED_GEMM_HOPPER
  bind_hopper<DType::kBFloat16>(module.def_submodule("hopper_bf16"));
  bind_hopper<DType::kFloat16>(module.def_submodule("hopper_fp16"));
  expose(module, "dense_mlp_forward", dense_mlp::forward);
  expose(module, "dense_mlp_backward", dense_mlp::backward);
  module.def("dense_mlp_scratch_bytes", dense_mlp::scratch_bytes);
#endif
#ifdef GROUPED_GEMM_ROUTING
  expose(module, "sort_scratch_bytes", routing::sort_scratch_bytes);
  expose(module, "sort", routing::sort);
  expose(module, "gather", routing::gather);
  expose(module, "combine", routing::combine);
  expose(module, "dots", routing::dots);
#endif
}
