// Exposes the host-side choices of the `cutlass` and `blaslt` back ends.
#include "cutlass_extensions/quantized/plan.hpp"
#include "grouped_gemm/blaslt/lru_cache.hpp"
#include "grouped_gemm/cutlass/plan.hpp"

using namespace grouped_gemm;

extern "C" int tile_shared_bytes() { return sm80::kTile.shared_bytes(); }

extern "C" void problem_list(int experts, int columns, int trans_a, int* result) {
  const sm80::ProblemList list(experts + !trans_a, columns);
  result[0] = list.band_columns;
  result[1] = list.bands;
  result[2] = list.count();
}

// Writes the width, the splits, the bytes of shared memory, and whether it is the narrow kernel.
extern "C" void warp_plan(int groups, int rows, int n, int k, int bits, int sms, int shared_bytes,
                          int* result) {
  const WarpPlan plan =
      plan_warps({groups, rows, n, k, false}, layout_of(bits == 4 ? Format::kInt4 : Format::kInt8),
                 {sms, shared_bytes}, true);
  result[0] = plan.max_width();
  result[1] = plan.splits();
  result[2] = plan.shared_bytes(layout_of(bits == 4 ? Format::kInt4 : Format::kInt8));
  result[3] = plan.narrow;
}

// Looks up each key, and writes the step at which its value was made.
extern "C" void cache_history(int capacity, const int* keys, int count, int* made_at) {
  LruCache<int, int> cache(capacity);
  for (int step = 0; step < count; ++step)
    made_at[step] = cache.get(keys[step], [&] { return step; });
}
