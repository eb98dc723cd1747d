// The steps of a layer that are no product: deterministic, and portable to HIP.
//
// A slot is one of a token's k choices. rows [T, k] (int32) gives each slot's sorted row. A
// negative entry is a dropped slot: -1 has no row, and any other owns row -2 - entry, which holds
// zeros. Lines are contiguous. Weights are fp32, or fp64 with fp64 data; null ones are all 1. FP8
// results saturate, and are only for CUDA.
#pragma once

#include <cstddef>

#include "cutlass_extensions/epilogue/activation.hpp"
#include "grouped_gemm/runtime/problem.hpp"

namespace grouped_gemm::routing {

// All contiguous. The weights may be null, or of any float type. There may be fewer rows than
// slots, if they are enough for those that are not dropped.
struct Sort {
  Stack ids, weights;
  Stack slots, rows, sizes;  // int32: each sorted row's slot, `rows`, and each expert's size
  Stack row_weights;         // the weights by sorted row, with 0 for a dropped slot
};

// A stable sort by expert id, with dropped slots (id -1 or E) last. Traps on any other bad id.
size_t sort_scratch_bytes(const Queue& queue, int slots, int experts);
void sort(const Queue& queue, const Sort& sort, const Stack& scratch, Counters& counters);

struct Move {
  Stack tokens, sorted, rows;
  Stack weights;  // [T, k]; or with by_row, which only combine takes, one for each sorted row
  bool by_row;
  bool spares_unused;  // gather leaves the rows of dropped slots unwritten
  double scale;        // of combine's sums
};

// These trap on a row past the end of `sorted`.
// sorted[rows[t, j]] = weights[t, j] * tokens[t]
void gather(const Queue& queue, const Move& move);
// tokens[t] = the sum over j of weights[t, j] * sorted[rows[t, j]]
void combine(const Queue& queue, const Move& move);
// weights[t, j] = tokens[t] . sorted[rows[t, j]]: the weights' gradient in both of the above
void dots(const Queue& queue, const Move& move);

// out = row_weights * activation(pre), in 16 bits. Without a gate, out may be pre.
void activate(const Queue& queue, const Activation& activation, const Stack& pre,
              const Stack& row_weights, const Stack& out, UsedRows used);

// With s the row's weight and A = activation(pre), in 16 bits:
//   grad_pre = s grad activation'(pre),   scaled = s A,   sums = parts of sum(grad A).
// grad_pre may be pre, and scaled may be grad. The last two may be null.
inline constexpr int kPartFeatures = 128;
struct Derivative {
  Stack grad, pre, row_weights;
  Stack grad_pre, scaled;
  Stack sums;  // fp32 [ceil(I / kPartFeatures), M]
  UsedRows used;
};
void differentiate(const Queue& queue, const Activation& activation, const Derivative& derivative);

// The routing weights' gradient, in fp32: each row's parts [parts, M], plus its addend [M, 1]
// unless that is null. With `rows`, `out` is by slot.
void sum_parts(const Queue& queue, const Stack& parts, const Stack& addend, const Stack& rows,
               const Stack& out);

// out[row] = scale * b[expert] @ a[expert] @ x[the slot's token, or its row], for each slot that is
// not dropped. Nothing is empty. The factors are both fp32, or both of x's type, which has 16 bits.
struct Adapter {
  Stack x, a, b, ids, out;
  const int* rows;  // null if each slot is its own row
  bool has_tokens;  // x does
  float scale;
  float* thin;  // room for a value for each slot and rank
};
void adapt(const Queue& queue, const Adapter& adapter);

// Where each group's rows lie. Without starts they are packed, or have equal shares of the rows.
// This traps on groups that overlap or do not fit, and gives these two unless they are null:
//   spans [2, 2 E + 1]: the sizes and the starts of the groups, and then of the gaps;
//   used [1 + M]: the number of rows that the groups have, and then those rows.
struct RowLayout {
  Stack sizes, starts;
  bool by_capacity;
  int rows;
  int *spans, *used;
};
void find_spans(const Queue& queue, const RowLayout& layout);

// Rows that arrive in e4m3, on 16 bytes. `out` is contiguous.
// These give the numbers that they stand for, by fp32 scales [M, 1] or [M, ceil(K / 128)],
void widen_rows(const Queue& queue, const Stack& a, const Stack& scales, const Stack& out,
                UsedRows used);
// and their bytes in the order of fp8::depth_at, in whole runs.
void order_rows(const Queue& queue, const Stack& a, const Stack& out, UsedRows used);

}  // namespace grouped_gemm::routing
