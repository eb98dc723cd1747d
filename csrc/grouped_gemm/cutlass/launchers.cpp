#include "grouped_gemm/cutlass/product.hpp"
#include "grouped_gemm/runtime/arguments.hpp"

namespace grouped_gemm::sm80 {
namespace {

// By the names in grouped_gemm/backends/cutlass.py.
Launch* kernel_named(std::string_view name) {
#ifdef GROUPED_GEMM_SM80
  if (name == "bf16") return launch_bf16;
  if (name == "fp16") return launch_fp16;
  if (name == "tf32") return launch_tf32;
#endif
#ifdef GROUPED_GEMM_SM75
  if (name == "turing") return launch_turing;
#endif
  if (name == "fp32") return launch_fp32;
  throw std::logic_error("the kernels are built without CUTLASS's " + std::string(name));
}

void product(const Step& step) {
  gmm(problem_of(step), gather_of(step), kernel_named(step.text("kernel")));
}

size_t list_bytes(const Step& step) { return ProblemList(problem_of(step)).bytes(); }

}  // namespace
}  // namespace grouped_gemm::sm80

grouped_gemm::Launchers grouped_gemm::cutlass_launchers() {
  return {{"cutlass.product",
           {sm80::product, takes::kProduct + takes::kGather + takes::kLayout + "[#of_b] $kernel",
            sm80::list_bytes}}};
}
