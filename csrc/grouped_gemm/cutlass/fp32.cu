#include "grouped_gemm/cutlass/launch.cuh"

void grouped_gemm::sm80::launch_fp32(const Problem& problem, const Gather& gather,
                                     const Arguments& arguments) {
  launch_product<Scalar, float>(problem, gather, arguments);
}
