#include "routing/portable.cuh"
#include "routing/routing.hpp"

#ifdef __HIP_PLATFORM_AMD__
#include <hipcub/device/device_radix_sort.hpp>
namespace cub = hipcub;
#else
#include <cub/device/device_radix_sort.cuh>
#endif

namespace grouped_gemm::routing {
namespace {

// The scratch holds three arrays of one int per slot, and then the library's own.
constexpr int kArrays = 3;

// Records where a slot has gone.
struct Placer {
  int* rows;
  Stack weights, row_weights;

  __device__ void operator()(int slot, int row, bool kept) const {
    rows[slot] = kept ? row : -2 - row;
    if (!weights.data) return;
    if (row_weights.dtype == DType::kFloat64) {
      static_cast<double*>(row_weights.data)[row] = kept ? read_weight<double>(weights, slot) : 0;
    } else {
      static_cast<float*>(row_weights.data)[row] = kept ? read_weight<float>(weights, slot) : 0;
    }
  }
};

__global__ void make_keys(GroupSizes ids, int count, int experts, unsigned* keys, int* slots) {
  for (int64_t slot = first_item(); slot < count; slot += item_stride()) {
    keys[slot] = key_of(ids[slot], experts);
    slots[slot] = slot;
  }
}

__device__ int count_below(const unsigned* sorted, int count, unsigned key) {
  int low = 0;
  while (count > 0) {
    const int half = count / 2;
    const bool below = sorted[low + half] < key;
    low += below ? half + 1 : 0;
    count = below ? count - half - 1 : half;
  }
  return low;
}

__global__ void invert_and_count(const unsigned* keys, const int* slots, int count, int experts,
                                 const Placer place, int* sizes) {
  for (int64_t i = first_item(); i < count + experts; i += item_stride()) {
    if (i < experts) {
      sizes[i] = count_below(keys, count, i + 1) - count_below(keys, count, i);
    } else {
      const int row = i - experts;
      place(slots[row], row, keys[row] < static_cast<unsigned>(experts));
    }
  }
}

// Few slots are sorted in one launch: a team of threads compares each item with all of them.
constexpr int kFewBits = 11, kFewSlots = 1 << kFewBits, kTeam = 8;

__global__ void sort_few(GroupSizes ids, int count, int experts, int* slots, const Placer place,
                         int* sizes) {
  __shared__ uint4 vectors[kFewSlots / 4];
  __shared__ int counts[kThreads];
  auto* keys = reinterpret_cast<unsigned*>(vectors);  // the expert, and then the slot
  const int used = divide_up(count, 4);
  follow_earlier_kernels();
#pragma unroll 4
  for (int slot = threadIdx.x; slot < 4 * used; slot += kThreads) {
    keys[slot] = key_of(slot < count ? ids[slot] : -1, experts) << kFewBits | slot;
  }
  __syncthreads();

  // A slot counts the keys below its own, and an expert those in its range.
  const int slot = first_item() / kTeam, member = threadIdx.x % kTeam, expert = slot - count;
  const unsigned low = expert < 0 ? 0 : expert << kFewBits,
                 span = expert < 0 ? keys[slot] : kFewSlots;
  int found = 0;
#pragma unroll 4
  for (int i = member; i < used; i += kTeam) {
    const uint4 v = vectors[i];
    found += (v.x - low < span) + (v.y - low < span) + (v.z - low < span) + (v.w - low < span);
  }
  counts[threadIdx.x] = found;
  __syncthreads();
  if (member > 0 || expert >= experts) return;
  for (int i = 1; i < kTeam; ++i) found += counts[threadIdx.x + i];
  if (expert >= 0) {
    sizes[expert] = found;
  } else {
    slots[found] = slot;
    place(slot, found, span >> kFewBits < static_cast<unsigned>(experts));
  }
}

// With null scratch, it only sets `bytes`.
void sort_pairs(const Queue& queue, void* scratch, size_t& bytes, const unsigned* keys,
                unsigned* sorted_keys, const int* slots, int* sorted_slots, int count,
                int experts) {
  int bits = 1;
  while (experts >> bits) ++bits;
  check(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted_keys, slots, sorted_slots,
                                        count, 0, bits, static_cast<GPU(Stream_t)>(queue.stream)),
        "sorting the slots");
}

size_t array_bytes(int slots) { return (slots * sizeof(int) + 255) / 256 * 256; }

}  // namespace

size_t sort_scratch_bytes(const Queue& queue, int slots, int experts) {
  if (slots <= kFewSlots) return 0;
  size_t bytes = 0;
  sort_pairs(queue, nullptr, bytes, nullptr, nullptr, nullptr, nullptr, slots, experts);
  return kArrays * array_bytes(slots) + bytes;
}

void sort(const Queue& queue, const Sort& sort, const Stack& scratch) {
  const auto& [ids, weights, slots, rows, sizes, row_weights] = sort;
  const int count = slots.columns, experts = sizes.columns;
  const GroupSizes values{ids.data, ids.dtype == DType::kInt64};
  auto ints = [](const Stack& x) { return static_cast<int*>(x.data); };
  const Placer place{ints(rows), weights, row_weights};
  if (count <= kFewSlots) {
    return launch_early(sort_few, kTeam * (count + experts), queue, values, count, experts,
                        ints(slots), place, ints(sizes));
  }
  auto array = [&](int i) {
    return scratch.at(0, 0, i * array_bytes(count) / size_of(scratch.dtype));
  };
  auto* keys = static_cast<unsigned*>(array(0));
  auto* sorted_keys = static_cast<unsigned*>(array(1));
  auto* unsorted_slots = static_cast<int*>(array(2));
  size_t bytes = scratch.columns * size_of(scratch.dtype) - kArrays * array_bytes(count);

  launch(make_keys, count, queue, values, count, experts, keys, unsorted_slots);
  sort_pairs(queue, array(kArrays), bytes, keys, sorted_keys, unsorted_slots, ints(slots), count,
             experts);
  launch(invert_and_count, count + experts, queue, sorted_keys, ints(slots), count, experts, place,
         ints(sizes));
}

}  // namespace grouped_gemm::routing
