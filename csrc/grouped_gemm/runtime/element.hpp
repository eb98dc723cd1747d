// CUTLASS's name for a 16-bit type.
#pragma once

#include <cutlass/numeric_types.h>

#include <type_traits>

#include "grouped_gemm/runtime/problem.hpp"

namespace grouped_gemm {

template <DType dtype>
using ElementOf =
    std::conditional_t<dtype == DType::kBFloat16, cutlass::bfloat16_t, cutlass::half_t>;

}  // namespace grouped_gemm
