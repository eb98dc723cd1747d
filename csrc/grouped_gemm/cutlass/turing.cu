#include "grouped_gemm/cutlass/launch.cuh"

void grouped_gemm::sm80::launch_turing(const Problem& problem, const Gather& gather,
                                       const Arguments& arguments) {
  if (problem.out.dtype == DType::kFloat32)
    return launch_product<Turing, float>(problem, gather, arguments);
  launch_product<Turing, cutlass::half_t>(problem, gather, arguments);
}
