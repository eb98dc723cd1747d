#include "grouped_gemm/platform.hpp"

#include <dlfcn.h>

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

}  // namespace grouped_gemm
