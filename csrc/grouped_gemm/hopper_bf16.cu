#include "grouped_gemm/hopper_fused_launch.cuh"

template struct grouped_gemm::hopper::Products<grouped_gemm::DType::kBFloat16>;
