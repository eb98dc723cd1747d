#include "grouped_gemm/cutlass/product.hpp"
#include "grouped_gemm/runtime/group_place.cuh"
#include "grouped_gemm/runtime/platform.hpp"

namespace grouped_gemm::sm80 {
namespace {

__device__ int64_t line_stride(const Stack& matrix, bool row_major) {
  return row_major ? matrix.row_stride : matrix.column_stride;
}

// A gathered operand comes as its slots, for GatherIterator.
__global__ void fill_arguments(const Problem problem, const ProblemList list, const Arguments to) {
  const auto [group, start, size, rank] = place_group(problem);
  if (group >= list.groups) return;
  const bool unused = group >= problem.groups();
  const auto [a, b, out, bias] = problem.product(group, start, size);
  // A depth of 0 gives zeros, which there is no need to add.
  const int depth = unused ? 0 : a.columns;
  const int rows = depth == 0 && problem.accumulate ? 0 : out.rows;

  for (int band = 0; band < list.bands; ++band) {
    // Tiles are dealt round robin, so the longest go first, and none is left for the end.
    const int i = (problem.trans_a ? rank : group) * list.bands + band;
    const int column = band * list.band_columns;
    to.shapes[i][0] = rows;
    to.shapes[i][1] = lesser<int>(list.band_columns, out.columns - column);
    to.shapes[i][2] = depth;
    to.a[i] = a.data;
    to.lda[i] = a.dtype == DType::kInt32 ? 0 : line_stride(a, !problem.trans_a);
    to.b[i] = b.at(0, 0, column);
    to.ldb[i] = b.dtype == DType::kInt32 ? column : line_stride(b, b.column_stride == 1);
    to.d[i] = out.at(0, 0, column);
    to.ldd[i] = out.row_stride;
    // A stride of 0 broadcasts the bias, and CUTLASS reads a null pointer as zeros.
    to.c[i] = problem.accumulate ? to.d[i]
              : bias && !unused  ? problem.bias.at(0, group, column)
                                 : nullptr;
    to.ldc[i] = problem.accumulate ? out.row_stride : 0;
  }
}

}  // namespace

void gmm(const Problem& problem, const Gather& gather, Launch* launch) {
  Problem sorted = problem;
  if (gather.slots.data) {
    Stack& operand = gather.of_b ? sorted.b : sorted.a;
    operand = {gather.slots.data, DType::kInt32, 1, gather.slots.columns, operand.columns, 0, 1, 0};
  }
  const ProblemList list(problem);
  const int n = list.count();
  auto* pointers = static_cast<void**>(problem.scratch);
  auto* strides = reinterpret_cast<int64_t*>(pointers + 4 * n);
  auto* shapes = reinterpret_cast<int (*)[3]>(strides + 4 * n);
  const Arguments arguments{
      n,       shapes,      pointers,        pointers + n,   pointers + 2 * n, pointers + 3 * n,
      strides, strides + n, strides + 2 * n, strides + 3 * n};
  fill_arguments<<<divide_up(list.groups, kPlaceThreads), kPlaceThreads, 0,
                   static_cast<cudaStream_t>(problem.stream)>>>(sorted, list, arguments);
  check(cudaGetLastError(), "filling CUTLASS's arguments");
  launch(problem, gather, arguments);
}

}  // namespace grouped_gemm::sm80
