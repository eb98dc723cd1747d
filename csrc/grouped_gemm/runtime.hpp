// Helpers over the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace grouped_gemm {

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that a later call does not inherit the error
  throw std::runtime_error(std::string("grouped_gemm: ") + what +
                           " failed: " + cudaGetErrorString(status));
}

}  // namespace grouped_gemm
