#include "grouped_gemm/cutlass/launch.cuh"

void grouped_gemm::sm80::launch_tf32(const Problem& problem, const Gather& gather,
                                     const Arguments& arguments) {
  launch_product<Ampere<float>, float>(problem, gather, arguments);
}
