#include "grouped_gemm/blaslt/library.hpp"

#include <array>
#include <cstring>
#include <string_view>
#include <utility>

#include "grouped_gemm/blaslt/quirks.hpp"

namespace grouped_gemm::blaslt {

void check(BLAS(Status_t) status, const char* what) {
  if (status == BLAS_ENUM(_STATUS_SUCCESS)) return;
  const auto message = std::string(what) + " failed with BLASLt status " + std::to_string(status);
  const Status kind = status == BLAS_ENUM(_STATUS_NOT_SUPPORTED)    ? Status::kNotSupported
                      : status == BLAS_ENUM(_STATUS_INVALID_VALUE)  ? Status::kInvalidValue
                      : status == BLAS_ENUM(_STATUS_INTERNAL_ERROR) ? Status::kInternalError
                                                                    : Status::kOther;
  if (means_unsupported(kHip, kind)) throw Unsupported(message);
  throw std::runtime_error("grouped_gemm: " + message);
}

BLAS(LtHandle_t) make_handle() {
  BLAS(LtHandle_t) handle;
  check(BLAS_CALL(LtCreate)(&handle), "creating a handle");
  return handle;
}

GPU(DataType) data_type(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return GPU_TYPE(R_16BF);
    case DType::kFloat16:
      return GPU_TYPE(R_16F);
    case DType::kFloat32:
      return GPU_TYPE(R_32F);
    case DType::kFloat64:
      return GPU_TYPE(R_64F);
    case DType::kInt32:
      return GPU_TYPE(R_32I);
    case DType::kInt8:
      return GPU_TYPE(R_8I);
#ifdef __HIP_PLATFORM_AMD__
    case DType::kE4M3Fnuz:
      return HIP_R_8F_E4M3_FNUZ;
    case DType::kE5M2Fnuz:
      return HIP_R_8F_E5M2_FNUZ;
    case DType::kE4M3:  // HIP_R_8F_E4M3 and HIP_R_8F_E5M2, which older headers lack
      return static_cast<hipDataType>(28);
    case DType::kE5M2:
      return static_cast<hipDataType>(29);
#else
    case DType::kE4M3:
      return CUDA_R_8F_E4M3;
    case DType::kE5M2:
      return CUDA_R_8F_E5M2;
#endif
    default:
      throw Unsupported("it has another kind of FP8");
  }
}

std::map<std::string, int> epilogues() {
#define GG_EPILOGUE(name)                \
  {                                      \
    #name, BLAS_ENUM(LT_EPILOGUE_##name) \
  }
  return {
      GG_EPILOGUE(DEFAULT),     GG_EPILOGUE(BIAS),          GG_EPILOGUE(RELU),
      GG_EPILOGUE(RELU_BIAS),   GG_EPILOGUE(GELU),          GG_EPILOGUE(GELU_BIAS),
      GG_EPILOGUE(GELU_AUX),    GG_EPILOGUE(GELU_AUX_BIAS), GG_EPILOGUE(DGELU),
      GG_EPILOGUE(DGELU_BGRAD), GG_EPILOGUE(BGRADA),        GG_EPILOGUE(BGRADB),
#ifndef __HIP_PLATFORM_AMD__
      GG_EPILOGUE(RELU_AUX),    GG_EPILOGUE(RELU_AUX_BIAS), GG_EPILOGUE(DRELU),
      GG_EPILOGUE(DRELU_BGRAD),
#endif
  };
#undef GG_EPILOGUE
}

#ifdef __HIP_PLATFORM_AMD__

std::string library() {
  static const auto handle = make_handle();
  int version = 0;
  check(BLAS_CALL(LtGetVersion)(handle, &version), "reading the version");
  return "hipBLASLt " + std::to_string(version);
}

// An algorithm starts with the index of its solution, as hipblaslt_ext::getIndexFromAlgo reads it.
std::string algorithm_name(hipblasLtHandle_t handle, const hipblasLtMatmulAlgo_t& algorithm) {
  int solution;
  std::memcpy(&solution, algorithm.data, sizeof(solution));
  auto copy = algorithm;
  const std::string kernel = solutions::kernel_name(handle, copy);
  return "solution " + std::to_string(solution) + (kernel.empty() ? "" : ", kernel " + kernel);
}

int splits_of(const hipblasLtMatmulAlgo_t&) { return 1; }

#else

std::string library() { return "cuBLASLt " + std::to_string(BLAS_CALL(LtGetVersion)()); }

namespace {

// What follows the last underscore of an enumerator, such as 128x64: the library has hundreds of
// tiles, and no function that names them.
template <auto value>
std::string_view suffix() {
  const std::string_view signature = __PRETTY_FUNCTION__;
  const auto name = signature.substr(0, signature.find_first_of(";]"));
  return name.substr(name.rfind('_') + 1);
}

template <class Enum, size_t... I>
std::string spell(size_t value, std::index_sequence<I...>) {
  static const std::array names{suffix<static_cast<Enum>(I)>()...};
  const bool named = value < names.size() && names[value].find(')') == std::string_view::npos;
  return named ? std::string(names[value]) : "#" + std::to_string(value);
}

template <class T>
T config(const cublasLtMatmulAlgo_t& algorithm, cublasLtMatmulAlgoConfigAttributes_t name) {
  T value;
  check(BLAS_CALL(LtMatmulAlgoConfigGetAttribute)(&algorithm, name, &value, sizeof(T), nullptr),
        "describing an algorithm");
  return value;
}

}  // namespace

int splits_of(const cublasLtMatmulAlgo_t& algorithm) {
  return config<int>(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM);
}

std::string algorithm_name(cublasLtHandle_t, const cublasLtMatmulAlgo_t& algorithm) {
  std::string name = "kernel " + std::to_string(config<int>(algorithm, CUBLASLT_ALGO_CONFIG_ID));
  if (const auto tile = config<uint32_t>(algorithm, CUBLASLT_ALGO_CONFIG_TILE_ID)) {
    name += ", tile " +
            spell<cublasLtMatmulTile_t>(tile, std::make_index_sequence<CUBLASLT_MATMUL_TILE_END>{});
  }
  if (const auto stages = config<uint32_t>(algorithm, CUBLASLT_ALGO_CONFIG_STAGES_ID)) {
    name += ", stages " + spell<cublasLtMatmulStages_t>(
                              stages, std::make_index_sequence<CUBLASLT_MATMUL_STAGES_END>{});
  }
  if (const auto cluster = config<uint16_t>(algorithm, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID)) {
    name += ", cluster " + spell<cublasLtClusterShape_t>(
                               cluster, std::make_index_sequence<CUBLASLT_CLUSTER_SHAPE_END>{});
  }
  auto add = [&](const char* label, int value, int usual = 0) {
    if (value != usual) name += ", " + (label + (" " + std::to_string(value)));
  };
  add("split K", splits_of(algorithm), 1);
  add("swizzle", config<int>(algorithm, CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING));
  add("inner shape", config<uint16_t>(algorithm, CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID));
  add("option", config<int>(algorithm, CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION));
  return name;
}

#endif

}  // namespace grouped_gemm::blaslt
