#include "grouped_gemm/hopper.hpp"
#include "grouped_gemm/hopper_launch.cuh"

void grouped_gemm::hopper::gmm_bf16(const Problem& problem) {
  launch_element<cutlass::bfloat16_t>(problem);
}
