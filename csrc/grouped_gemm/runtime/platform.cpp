#include "grouped_gemm/runtime/platform.hpp"

#include <dlfcn.h>

#ifndef __HIP_PLATFORM_AMD__
#include <cuda.h>
#endif

namespace grouped_gemm {
namespace {
std::string torch_library;
}

void set_torch_library(const std::string& path) { torch_library = path; }

void* from_torch(const char* function) {
  void* library = dlopen(torch_library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  void* found = library ? dlsym(library, function) : nullptr;
  if (!found) {
    throw std::runtime_error(std::string("grouped_gemm: ") + function +
                             " is in no library that torch has loaded for " + torch_library);
  }
  return found;
}

#ifdef __HIP_PLATFORM_AMD__

void use_device(int device) { check(GPU_CALL(SetDevice)(device), "selecting the device"); }

int count_sms(int device) {
  int sms = 0;
  check(GPU_CALL(DeviceGetAttribute)(&sms, hipDeviceAttributeMultiprocessorCount, device),
        "counting SMs");
  return sms;
}

int count_sms(int device, void*) { return count_sms(device); }

#else

void* from_driver(const char* function, int version) {
  void* address = nullptr;
  cudaDriverEntryPointQueryResult found;
#if CUDART_VERSION >= 12050
  const auto status =
      cudaGetDriverEntryPointByVersion(function, &address, version, cudaEnableDefault, &found);
#else
  const auto status = cudaGetDriverEntryPoint(function, &address, cudaEnableDefault, &found);
#endif
  if (status == cudaSuccess) return found == cudaDriverEntryPointSuccess ? address : nullptr;
  (void)cudaGetLastError();  // the driver is older than `version`
  return nullptr;
}

void use_device(int device) {
  static const auto device_of_context =
      reinterpret_cast<CUresult (*)(CUdevice*)>(from_driver("cuCtxGetDevice", 12000));
  CUdevice current;  // a new thread, such as autograd's, may have no context yet
  if (device_of_context && device_of_context(&current) == CUDA_SUCCESS && current == device) return;
  check(cudaSetDevice(device), "selecting the device");
}

int count_sms(int device) {
  int sms = 0;
  check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device), "counting SMs");
  return sms;
}

int count_sms(int device, void* stream) {
  static const auto context_of =
      reinterpret_cast<CUresult (*)(void*, CUcontext*)>(from_driver("cuStreamGetCtx", 12000));
  static const auto resource_of =
      reinterpret_cast<decltype(&cuCtxGetDevResource)>(from_driver("cuCtxGetDevResource", 12040));
  CUcontext context;
  CUdevResource share{};
  const bool known = resource_of && context_of(stream, &context) == CUDA_SUCCESS &&
                     resource_of(context, &share, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS;
  return known ? share.sm.smCount : count_sms(device);
}

#endif

}  // namespace grouped_gemm
