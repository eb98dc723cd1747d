#include "grouped_gemm/hopper/fp8_launch.cuh"

template struct grouped_gemm::hopper::Fp8Products<grouped_gemm::DType::kBFloat16, true>;
