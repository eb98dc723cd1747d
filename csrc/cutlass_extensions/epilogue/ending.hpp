// What `linear` may do around its activation, as FasterTransformer's epilogues do. Plain C++.
#pragma once

#include "cutlass_extensions/host_device.hpp"

namespace grouped_gemm {

// The matrices are contiguous and of the inputs' type, or null.
struct Ending {
  void* bias = nullptr;      // of the product's whole shape, added before the activation
  void* residual = nullptr;  // of the result's shape
  bool multiplies = false, relu = false;

  bool any() const { return bias || residual || relu; }

  GG_HOST_DEVICE float apply(float y, float from_residual) const {
    if (residual) y = multiplies ? y * from_residual : y + from_residual;
    return relu && y < 0 ? 0 : y;
  }
};

}  // namespace grouped_gemm
