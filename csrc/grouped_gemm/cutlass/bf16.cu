#include "grouped_gemm/cutlass/launch.cuh"

void grouped_gemm::sm80::launch_bf16(const Problem& problem, const Gather& gather,
                                     const Arguments& arguments) {
  launch_element<cutlass::bfloat16_t>(problem, gather, arguments);
}
