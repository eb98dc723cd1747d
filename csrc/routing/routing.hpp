// Moves rows between token order and expert order: deterministic, and portable to HIP.
//
// A slot is one of a token's k choices. rows [T, k] (int32) gives each slot's sorted row. A
// negative entry is a dropped slot: -1 has no row, and any other owns row -2 - entry, which holds
// zeros. Lines are contiguous. Weights [T, k] are fp32, or fp64 with fp64 data; null ones are
// all 1. FP8 results saturate, and are only for CUDA.
#pragma once

#include <cstddef>

#include "grouped_gemm/problem.hpp"

namespace grouped_gemm::routing {

// A stable sort by expert id, with dropped slots (id -1 or E) last. Traps on any other bad id.
// Writes each sorted row's slot, `rows`, and each expert's size, all int32.
size_t sort_scratch_bytes(const Queue& queue, int slots, int experts);
void sort(const Queue& queue, const Stack& ids, const Stack& slots, const Stack& rows,
          const Stack& sizes, const Stack& scratch);

// These trap on a row past the end of `sorted`.
// sorted[rows[t, j]] = weights[t, j] * tokens[t]
void gather(const Queue& queue, const Stack& tokens, const Stack& sorted, const Stack& rows,
            const Stack& weights);
// tokens[t] = the sum over j of weights[t, j] * sorted[rows[t, j]]
void combine(const Queue& queue, const Stack& tokens, const Stack& sorted, const Stack& rows,
             const Stack& weights);
// weights[t, j] = tokens[t] . sorted[rows[t, j]]: the weights' gradient in both of the above
void dots(const Queue& queue, const Stack& tokens, const Stack& sorted, const Stack& rows,
          const Stack& weights);

}  // namespace grouped_gemm::routing
