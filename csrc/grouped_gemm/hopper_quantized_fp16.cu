#include "grouped_gemm/hopper_quantized_launch.cuh"

template struct grouped_gemm::hopper::Quantized<grouped_gemm::DType::kFloat16>;
