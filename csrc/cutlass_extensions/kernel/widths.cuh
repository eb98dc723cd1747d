// Picks the code that is compiled for a tile's width.
#pragma once

#include <cute/numeric/integral_constant.hpp>

namespace grouped_gemm {

// Calls f with `width` as a compile-time constant.
template <class Config, int Width = Config::kMaxWidth, class F>
__device__ __forceinline__ void with_width(int width, F f) {
  if constexpr (Width == Config::kWidthStep) {
    f(cute::Int<Width>{});
  } else if (width == Width) {
    f(cute::Int<Width>{});
  } else {
    with_width<Config, Width - Config::kWidthStep>(width, f);
  }
}

}  // namespace grouped_gemm
