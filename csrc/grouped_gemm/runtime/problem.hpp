// One grouped product as Python hands it over: raw pointers, shapes and strides, already checked.
#pragma once

#include <cstdint>
#include <stdexcept>

#include "cutlass_extensions/scheduler/group_sizes.hpp"
#include "cutlass_extensions/scheduler/tiling.hpp"
#include "grouped_gemm/runtime/counters.hpp"

namespace grouped_gemm {

enum class DType {
  kBFloat16,
  kFloat16,
  kFloat32,
  kFloat64,
  kInt32,
  kInt64,
  kInt8,
  kUInt8,
  kE4M3,
  kE5M2,
  kE4M3Fnuz,
  kE5M2Fnuz
};
// torch's names for them, by which Python passes them.
inline constexpr const char* kDTypeNames[] = {
    "bfloat16", "float16", "float32",       "float64",     "int32",           "int64",
    "int8",     "uint8",   "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"};

GG_HOST_DEVICE constexpr int size_of(DType dtype) {
  if (dtype >= DType::kInt8) return 1;
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) return 2;
  return dtype == DType::kFloat32 || dtype == DType::kInt32 ? 4 : 8;
}

// A tensor as a stack of matrices: missing leading dimensions have size 1. Strides count elements.
struct Stack {
  void* data = nullptr;
  DType dtype = DType::kBFloat16;
  int64_t count = 1, rows = 1, columns = 1;
  int64_t stride = 0, row_stride = 0, column_stride = 0;

  GG_HOST_DEVICE bool empty() const { return count == 0 || rows == 0 || columns == 0; }

  GG_HOST_DEVICE void* at(int64_t index, int64_t row, int64_t column) const {
    const int64_t offset = index * stride + row * row_stride + column * column_stride;
    return static_cast<char*>(data) + offset * size_of(dtype);
  }

  GG_HOST_DEVICE Stack transposed() const {
    return {data, dtype, count, columns, rows, stride, column_stride, row_stride};
  }

  GG_HOST_DEVICE Stack matrix(int64_t index) const {
    return {at(index, 0, 0), dtype, 1, rows, columns, 0, row_stride, column_stride};
  }

  GG_HOST_DEVICE Stack row_range(int64_t start, int64_t size) const {
    return {at(0, start, 0), dtype, count, size, columns, stride, row_stride, column_stride};
  }
};

// Where work runs.
struct Queue {
  int device;
  void* stream;
  int sms;  // that it may use: a green context's streams have only its share
  // Of those, for other kernels. Only grids and tiles' widths heed it, so that no bit changes.
  int reserved_sms;
};

// An operand that holds tokens: its row i is row slots[i] / top_k. Null slots mean no gather.
struct Gather {
  Stack slots;
  int top_k = 1;
  bool of_b = false;  // only with trans_a; otherwise it is a

  unsigned row_bytes(const Stack& tokens) const {
    const int64_t bytes =
        slots.data && tokens.rows > 1 ? tokens.row_stride * size_of(tokens.dtype) : 0;
    if (bytes >> 32) {
      throw std::invalid_argument("the tokens lie 4 GiB or more apart; expected a smaller stride");
    }
    return bytes;
  }
};

// The rows that a pass works on: all, or those that find_spans has listed after their number.
struct UsedRows {
  const int* list = nullptr;

  GG_HOST_DEVICE int64_t count(int64_t all) const { return list ? *list : all; }
  GG_HOST_DEVICE int64_t operator[](int64_t index) const { return list ? list[1 + index] : index; }
};

// One group's out = a @ b + bias.
struct GroupProduct {
  Stack a, b, out;
  void* bias;  // a row, or null
};

// Without trans_a: a [M, K], b [E, K, N], out [M, N], and bias [E, N] unless its data is null.
// With trans_a:    a [M, K], b [M, N],    out [E, K, N].
// sizes [E] is contiguous, and out is not empty. For our own kernels, null sizes make one group.
struct Problem : Queue {
  Stack a, b, sizes, bias, out;
  // For the `hopper` back end, unless null: projected [M, r] @ factor [E, r, N] is added.
  Stack projected, factor;
  Stack spans;         // find_spans's, or absent if the groups are packed
  bool spares_unused;  // rows of `out`, which then stay unwritten
  bool trans_a;
  bool accumulate;
  bool tf32;      // fp32 inputs may be rounded to TF32
  void* scratch;  // on the device; each back end says how much it needs
  Counters* counters;
  // For the `hopper` back end: the stages of weights that go into L2 while the kernel before it
  // ends. Unless it is 0, the sizes and the counters are read that early too.
  int head_start;

  GG_HOST_DEVICE int64_t groups() const { return sizes.columns; }
  GG_HOST_DEVICE bool has_gaps() const { return spans.rows == 2; }
  GG_HOST_DEVICE int gaps() const { return has_gaps() ? groups() + 1 : 1; }
  GG_HOST_DEVICE bool skips_zeros() const { return accumulate || spares_unused; }

  Extents extents(int rows, int features, int shared) const {
    return {static_cast<int>(groups()), rows, features, shared, skips_zeros(), gaps()};
  }

  GG_HOST_DEVICE GroupSizes group_sizes(int rows = 0) const {
    if (has_gaps()) return {spans.data, false, 0, static_cast<const int*>(spans.at(0, 1, 0))};
    return {sizes.data, sizes.dtype == DType::kInt64, rows};
  }

  GG_HOST_DEVICE GroupProduct product(int64_t group, int64_t start, int64_t size) const {
    const Stack rows = a.row_range(start, size);
    if (trans_a) return {rows.transposed(), b.row_range(start, size), out.matrix(group), nullptr};
    return {rows, b.matrix(group), out.row_range(start, size),
            bias.data ? bias.at(0, group, 0) : nullptr};
  }
};

}  // namespace grouped_gemm
