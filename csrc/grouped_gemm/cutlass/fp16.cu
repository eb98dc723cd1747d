#include "grouped_gemm/cutlass/launch.cuh"

void grouped_gemm::sm80::launch_fp16(const Problem& problem, const Gather& gather,
                                     const Arguments& arguments) {
  launch_element<cutlass::half_t>(problem, gather, arguments);
}
