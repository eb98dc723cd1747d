#include "routing/portable.cuh"
#include "routing/routing.hpp"

namespace grouped_gemm::routing {
namespace {

// A block to each group, which finds the next start after its own. One more block stands for an
// empty group at row 0, so its gap is the first.
__global__ void place_groups(const RowLayout layout) {
  __shared__ unsigned before, next;  // the rows of earlier groups, and that start
  const GroupSizes sizes{layout.sizes.data, layout.sizes.dtype == DType::kInt64},
      starts{layout.starts.data, layout.starts.dtype == DType::kInt64};
  const int groups = layout.sizes.columns, group = blockIdx.x, rows = layout.rows;
  const int share = rows / max(groups, 1), room = layout.by_capacity ? share : rows;
  auto start_of = [&](int i) { return starts.data ? starts[i] : int64_t{i} * share; };
  if (threadIdx.x == 0) before = 0, next = rows;
  follow_earlier_kernels();
  const int64_t size = group < groups ? sizes[group] : 0;
  int64_t start = size ? start_of(group) : 0;
  __syncthreads();
  for (int other = threadIdx.x; other < groups; other += kThreads) {
    const int64_t its_size = sizes[other], its_start = start_of(other);
    if (its_size == 0 || other == group) continue;
    if (other < group) atomicAdd(&before, static_cast<unsigned>(its_size));
    if (start <= its_start && its_start < rows) atomicMin(&next, static_cast<unsigned>(its_start));
  }
  __syncthreads();

  int64_t end = next;
  if (!starts.data && !layout.by_capacity) start = before, end = rows;
  if (size < 0 || size > room || start < 0 || start > end - size || before + size > rows) {
    if (threadIdx.x > 0) return;
    fail(
        "grouped_gemm: group %lld has %lld rows from row %lld on; expected the groups apart, each "
        "within its capacity and the %lld rows\n",
        group, size, start, rows);
  }
  if (int* spans = layout.spans; spans && threadIdx.x == 0) {
    const int count = 2 * groups + 1, gap = groups + group;
    if (group < groups) spans[group] = size, spans[count + group] = start;
    spans[gap] = size || group == groups ? end - start - size : 0;
    spans[count + gap] = start + size;
  }
  if (!layout.used) return;
  if (group == groups && threadIdx.x == 0) layout.used[0] = before;
  for (int i = threadIdx.x; i < size; i += kThreads) layout.used[1 + before + i] = start + i;
}

}  // namespace

void find_spans(const Queue& queue, const RowLayout& layout) {
  launch_early(place_groups, (layout.sizes.columns + 1) * kThreads, queue, layout);
}

}  // namespace grouped_gemm::routing
