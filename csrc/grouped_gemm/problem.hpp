// One grouped product as Python hands it over: raw pointers, shapes and strides, already checked.
#pragma once

#include <cstdint>

namespace grouped_gemm {

// In the order of DTYPES in grouped_gemm/dispatch/_extension.py.
enum class DType { kBFloat16, kFloat16, kFloat32, kFloat64, kInt32, kInt64 };

constexpr int size_of(DType dtype) {
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) return 2;
  return dtype == DType::kFloat32 || dtype == DType::kInt32 ? 4 : 8;
}

// A tensor as a stack of matrices: missing leading dimensions have size 1. Strides count elements.
struct Stack {
  void* data = nullptr;
  DType dtype = DType::kBFloat16;
  int64_t count = 1, rows = 1, columns = 1;
  int64_t stride = 0, row_stride = 0, column_stride = 0;

  bool empty() const { return count == 0 || rows == 0 || columns == 0; }
  Stack transposed() const {
    return {data, dtype, count, columns, rows, stride, column_stride, row_stride};
  }
};

// Without trans_a: a [M, K], b [E, K, N], out [M, N], and bias [E, N] unless its data is null.
// With trans_a:    a [M, K], b [M, N],    out [E, K, N].
// sizes [E] is contiguous, and out is not empty.
struct Problem {
  Stack a, b, sizes, bias, out;
  bool trans_a;
  bool accumulate;
  void* scratch;  // on the device; each back end says how much it needs
  int device;
  void* stream;

  int64_t groups() const { return sizes.columns; }
};

}  // namespace grouped_gemm
