#include "grouped_gemm/hopper/quantized_launch.cuh"

template struct grouped_gemm::hopper::Quantized<grouped_gemm::DType::kBFloat16>;
