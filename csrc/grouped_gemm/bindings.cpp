// The Python module. It never sees torch: tensors arrive as addresses, types, shapes and strides.
#include "grouped_gemm/blaslt/blaslt.hpp"
#include "grouped_gemm/casters.hpp"
#include "grouped_gemm/runtime/arguments.hpp"
#include "grouped_gemm/runtime/platform.hpp"

namespace py = pybind11;

namespace grouped_gemm {
namespace {

const Launchers& launchers() {
  static const Launchers all = [] {
    Launchers built = blaslt_launchers();
#if defined(GROUPED_GEMM_SM75) || defined(GROUPED_GEMM_SM80)
    built.merge(cutlass_launchers());
#endif
#ifdef GROUPED_GEMM_SM80
    built.merge(few_slots_launchers());
    built.merge(grouped_mm_launchers());
    built.merge(quantized_launchers());
#endif
#ifdef GROUPED_GEMM_HOPPER
    built.merge(hopper_launchers());
#endif
#ifdef GROUPED_GEMM_ROUTING
    built.merge(routing_launchers());
#endif
    return built;
  }();
  return all;
}

Program make_program(const std::vector<std::pair<std::string, Arguments>>& named,
                     const std::vector<Temporary>& temporaries) {
  std::vector<Launch> launches;
  for (const auto& [name, arguments] : named) {
    if (!launchers().count(name)) throw std::logic_error("the kernels do not have " + name);
    launchers().at(name).check(name, arguments);
    launches.push_back({launchers().at(name), arguments});
  }
  return {launches, temporaries};
}

// Python has made the device torch's current one.
Queue queue_of(int device, uintptr_t stream, int reserved_sms = 0) {
  use_device(device);
  void* handle = reinterpret_cast<void*>(stream);
  return {device, handle, count_sms(device, handle), reserved_sms};
}

// `allocate` is a function of the scratch's bytes that returns a tensor.
void run_program(const Program& program, int device, uintptr_t stream, int reserved_sms,
                 int64_t tokens, int64_t rows, std::vector<uintptr_t> addresses,
                 const py::handle& allocate) {
  const Queue queue = queue_of(device, stream, reserved_sms);
  const size_t bytes = program.scratch_bytes(queue, {tokens, rows});
  const py::object scratch = bytes ? allocate(bytes) : py::object();
  const uintptr_t address = bytes ? scratch.attr("data_ptr")().cast<uintptr_t>() : 0;
  // A launch blocks when the GPU's queue is full, and other threads should run meanwhile.
  const py::gil_scoped_release unlocked;
  program.run(queue, {tokens, rows}, std::move(addresses), address, bytes);
}

void matmul(int device, uintptr_t stream, const blaslt::Matmul& matmul, const Stack& workspace) {
  const py::gil_scoped_release unlocked;
  blaslt::matmul(queue_of(device, stream), matmul, workspace);
}

std::vector<std::string> algorithms(int device, uintptr_t stream, const blaslt::Matmul& matmul) {
  const py::gil_scoped_release unlocked;
  return blaslt::algorithms(queue_of(device, stream), matmul);
}

}  // namespace
}  // namespace grouped_gemm

PYBIND11_MODULE(_grouped_gemm_kernels, module) {
  using namespace grouped_gemm;
  module.attr("constants") = GG_CONSTANTS;
  module.attr("architectures") = py::str(GROUPED_GEMM_ARCHITECTURES).attr("split")();
  module.def("set_torch_library", set_torch_library);

  py::list names;
  for (const auto& [name, launcher] : launchers()) names.append(name);
  module.attr("launchers") = names;
  py::class_<Program>(module, "Program", py::module_local())
      .def(py::init(&make_program))
      .def("run", run_program);

  module.def("blaslt_matmul", matmul);
  module.def("blaslt_algorithms", algorithms);
  module.def("blaslt_library", blaslt::library);
  module.attr("blaslt_epilogues") = blaslt::epilogues();
  module.attr("blaslt_workspace_bytes") = blaslt::kWorkspaceBytes;

#ifdef __HIP_PLATFORM_AMD__
  module.attr("platform") = "rocm";
  module.attr("toolkit") = py::make_tuple(HIP_VERSION_MAJOR, HIP_VERSION_MINOR);
#else
  module.attr("platform") = "cuda";
  module.attr("toolkit") = py::make_tuple(CUDART_VERSION / 1000, CUDART_VERSION / 10 % 100);
  // Of two devices. NVLink gives them that, and PCIe does not.
  module.def("shares_atomics", [](int device, int other) {
    int shares = 0;
    check(cudaDeviceGetP2PAttribute(&shares, cudaDevP2PAttrNativeAtomicSupported, device, other),
          "the query of two devices' link");
    return shares != 0;
  });
  module.def("driver", [] {
    int version = 0;  // stays so without a driver
    cudaDriverGetVersion(&version);
    return py::make_tuple(version / 1000, version / 10 % 100);
  });
#endif
}
