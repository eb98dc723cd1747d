#include "grouped_gemm/hopper/fused_launch.cuh"

template struct grouped_gemm::hopper::Products<grouped_gemm::DType::kBFloat16>;
