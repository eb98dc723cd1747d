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

// All contiguous. The weights may be null, or of any float type.
struct Sort {
  Stack ids, weights;
  Stack slots, rows, sizes;  // int32: each sorted row's slot, `rows`, and each expert's size
  Stack row_weights;         // the weights by sorted row, with 0 for a dropped slot
};

// A stable sort by expert id, with dropped slots (id -1 or E) last. Traps on any other bad id.
size_t sort_scratch_bytes(const Queue& queue, int slots, int experts);
void sort(const Queue& queue, const Sort& sort, const Stack& scratch);

struct Move {
  Stack tokens, sorted, rows;
  Stack weights;  // [T, k]; or with by_row, which only combine takes, one for each sorted row
  bool by_row;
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
              const Stack& row_weights, const Stack& out);

// With s the row's weight and A = activation(pre), in 16 bits:
//   grad_pre = s grad activation'(pre),   scaled = s A,   sums = parts of sum(grad A).
// grad_pre may be pre, and scaled may be grad. The last two may be null.
inline constexpr int kPartFeatures = 128;
struct Derivative {
  Stack grad, pre, row_weights;
  Stack grad_pre, scaled;
  Stack sums;  // fp32 [ceil(I / kPartFeatures), M]
};
void differentiate(const Queue& queue, const Activation& activation, const Derivative& derivative);

// The routing weights' gradient, in fp32: each row's parts [parts, M], plus its addend [M, 1]
// unless that is null. With `rows`, `out` is by slot.
void sum_parts(const Queue& queue, const Stack& parts, const Stack& addend, const Stack& rows,
               const Stack& out);

}  // namespace grouped_gemm::routing
