#include "grouped_gemm/quantized/launch.cuh"

template struct grouped_gemm::sm80::Quantized<grouped_gemm::DType::kBFloat16>;
