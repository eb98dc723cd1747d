// One set of names for CUDA with cuBLASLt and HIP with hipBLASLt, whose APIs match call for call.
//   GPU(Stream_t), BLAS(Status_t), BLAS_ENUM(_OP_T)   a type or a constant
//   GPU_CALL(SetDevice)(0), BLAS_CALL(LtCreate)(&h)   a function
#pragma once

#include <stdexcept>
#include <string>

#ifdef __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#define GPU(name) hip##name
// torch's wheels bring their own HIP runtime, and its streams mean nothing to a second copy.
#define GPU_CALL(name) FROM_TORCH(hip##name)
#define GPU_TYPE(name) HIP_##name
#define BLAS(name) hipblas##name
#define BLAS_ENUM(name) HIPBLAS##name
#define BLAS_CALL(name) FROM_TORCH(hipblas##name)
#else
#include <cuda_runtime.h>
#define GPU(name) cuda##name
#define GPU_CALL(name) cuda##name
#define GPU_TYPE(name) CUDA_##name
#define BLAS(name) cublas##name
#define BLAS_ENUM(name) CUBLAS##name
#define BLAS_CALL(name) FROM_TORCH(cublas##name)
#endif

#define FROM_TORCH(function)                                                        \
  [] {                                                                              \
    static const auto found =                                                       \
        reinterpret_cast<decltype(&function)>(grouped_gemm::from_torch(#function)); \
    return found;                                                                   \
  }()

namespace grouped_gemm {

// Names torch's GPU library. It and its dependencies are searched if loaded, and never loaded.
void set_torch_library(const std::string& path);
void* from_torch(const char* function);

inline void check(GPU(Error_t) status, const char* what) {
  if (status == GPU(Success)) return;
  (void)GPU_CALL(GetLastError)();  // so that a later call does not inherit the error
  throw std::runtime_error(std::string("grouped_gemm: ") + what +
                           " failed: " + GPU_CALL(GetErrorString)(status));
}

#ifndef __HIP_PLATFORM_AMD__
// A function of the driver as that CUDA version had it, or null. It is asked of the runtime, so
// that the module links no libcuda and imports without a driver.
void* from_driver(const char* function, int version);
#endif

// Gives this thread a context on the device. One that it has already, a green one too, stays.
void use_device(int device);

int count_sms(int device);
int count_sms(int device, void* stream);

}  // namespace grouped_gemm
