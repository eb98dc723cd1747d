#include "grouped_gemm/hopper/tensor_map.hpp"

#include <array>

#include "cutlass_extensions/kernel/config.hpp"
#include "cutlass_extensions/window.hpp"
#include "grouped_gemm/runtime/platform.hpp"

namespace grouped_gemm {
namespace {

auto find_encoder() {
  constexpr const char* kName = "cuTensorMapEncodeTiled";
  void* function = from_driver(kName, 12000);
  if (!function) check(cudaErrorInsufficientDriver, kName);
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// Without box_columns, a box's lines are swizzled.
CUtensorMap encode(const Stack& tensor, std::array<int64_t, 4> shape,
                   std::array<int64_t, 3> byte_strides, int box_rows, int box_columns = 0,
                   cuuint32_t box_depth = 1) {
  static const auto encoder = find_encoder();
  CUtensorMap map{};
  if (tensor.empty()) return map;  // TMA has no empty maps, and no tile reads an empty operand

  // Only an accumulating store looks at more than an element's size.
  const auto type = tensor.dtype == DType::kBFloat16  ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                    : tensor.dtype == DType::kFloat16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                    : tensor.dtype == DType::kFloat32 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                    : tensor.dtype == DType::kInt64   ? CU_TENSOR_MAP_DATA_TYPE_INT64
                    : tensor.dtype == DType::kInt32   ? CU_TENSOR_MAP_DATA_TYPE_INT32
                                                      : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  const auto swizzle = box_columns ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B;
  if (!box_columns) box_columns = kLineBytes / size_of(tensor.dtype);
  const cuuint32_t box[4] = {static_cast<cuuint32_t>(box_columns),
                             static_cast<cuuint32_t>(box_rows), box_depth, 1};
  const cuuint32_t element_strides[4] = {1, 1, 1, 1};
  const CUresult status =
      encoder(&map, type, 4, tensor.data, reinterpret_cast<const cuuint64_t*>(shape.data()),
              reinterpret_cast<const cuuint64_t*>(byte_strides.data()), box, element_strides,
              CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("grouped_gemm: cuTensorMapEncodeTiled failed with error " +
                             std::to_string(status));
  }
  return map;
}

// torch leaves the stride of a dimension of size 1 arbitrary, but TMA checks it.
int64_t byte_stride(const Stack& tensor, int64_t size, int64_t stride) {
  return size == 1 ? 16 : stride * size_of(tensor.dtype);
}

CUtensorMap encode_stack(const Stack& stack, int box_rows, int box_columns) {
  return encode(stack, {stack.columns, stack.rows, stack.count, 1},
                {byte_stride(stack, stack.rows, stack.row_stride),
                 byte_stride(stack, stack.count, stack.stride), 16},
                box_rows, box_columns);
}

}  // namespace

CUtensorMap stacked_map(const Stack& stack, int box_rows) {
  return encode_stack(stack, box_rows, 0);
}

CUtensorMap unswizzled_map(const Stack& stack, int box_columns, int box_rows) {
  return encode_stack(stack, box_rows, box_columns);
}

CUtensorMap runs_map(const Stack& values, int box_strips, int box_runs) {
  constexpr int kBytes = kStrip * 16, kWords = kBytes / sizeof(int);
  const int64_t strip_bytes = values.columns * sizeof(int);
  return encode(values, {kWords, values.rows, values.columns / kWords, values.count},
                {strip_bytes, kBytes, values.rows * strip_bytes}, box_strips, kWords, box_runs);
}

CUtensorMap ragged_map(const Stack& matrix, int box_rows) {
  const int64_t stride = byte_stride(matrix, matrix.rows, matrix.row_stride);
  return encode(matrix, {matrix.columns, kMaxRaggedRows, matrix.rows + 1, kMaxRaggedRows + 1},
                {stride, stride, (int64_t{1} << 35) - stride}, box_rows);
}

}  // namespace grouped_gemm
