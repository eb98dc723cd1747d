#include "routing/portable.cuh"
#include "routing/routing.hpp"

#ifdef __HIP_PLATFORM_AMD__
#include <hipcub/block/block_scan.hpp>
#include <hipcub/device/device_radix_sort.hpp>
namespace cub = hipcub;
#else
#include <cub/block/block_scan.cuh>
#include <cub/device/device_radix_sort.cuh>
#endif

namespace grouped_gemm::routing {
namespace {

// Records where a slot has gone.
struct Placer {
  int *slots, *rows, room;
  Stack weights, row_weights;

  __device__ void operator()(int slot, int row, bool kept) const {
    if (row >= room) {
      if (kept) trap();
      rows[slot] = -1;
      return;
    }
    slots[row] = slot;
    rows[slot] = kept ? row : -2 - row;
    if (!weights.data) return;
    if (row_weights.dtype == DType::kFloat64) {
      static_cast<double*>(row_weights.data)[row] = kept ? read_weight<double>(weights, slot) : 0;
    } else {
      static_cast<float*>(row_weights.data)[row] = kept ? read_weight<float>(weights, slot) : 0;
    }
  }
};

// The products' tile counters, unless they are null.
__device__ void zero(uint64_t* counters) {
  if (counters && first_item() < Counters::kCount) counters[first_item()] = 0;
}

// The library's radix sort takes any number. The scratch holds four arrays of one int for each
// slot, and then its own.
constexpr int kArrays = 4;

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

__global__ void sort_few(GroupSizes ids, int count, int experts, const Placer place, int* sizes,
                         uint64_t* counters) {
  __shared__ uint4 vectors[kFewSlots / 4];
  __shared__ int counts[kThreads];
  auto* keys = reinterpret_cast<unsigned*>(vectors);  // the expert, and then the slot
  const int used = divide_up(count, 4);
  follow_earlier_kernels();
  zero(counters);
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
    place(slot, found, span >> kFewBits < static_cast<unsigned>(experts));
  }
}

// More are sorted by counting, in two launches with a block to each chunk of the slots.
struct Chunks {
  // Each block reads every chunk's tallies, so there are many only where each would be long.
  static constexpr int kMost = 128, kMostSlots = 1 << 19, kMostKeys = 2048;
  int slots, keys, each, count;

  Chunks(int slots, int experts)
      : slots(slots),
        keys(experts + 1),
        each(divide_up(slots, (slots > 1 << 15 ? kMost : kMost / 4) * kThreads) * kThreads),
        count(divide_up(slots, each)) {}

  bool suit() const { return slots <= kMostSlots && keys <= kMostKeys; }
  __device__ int end() const { return lesser<int>(slots, (blockIdx.x + 1) * each); }
};

// tallies [chunks, keys] counts each chunk's slots by key.
__global__ void tally_chunks(GroupSizes ids, const Chunks chunks, int* tallies,
                             uint64_t* counters) {
  __shared__ int own[Chunks::kMostKeys];
  for (int key = threadIdx.x; key < chunks.keys; key += kThreads) own[key] = 0;
  follow_earlier_kernels();
  zero(counters);
  __syncthreads();
#pragma unroll 4
  for (int slot = blockIdx.x * chunks.each + threadIdx.x; slot < chunks.end(); slot += kThreads) {
    atomicAdd(&own[key_of(ids[slot], chunks.keys - 1)], 1);
  }
  __syncthreads();
  for (int key = threadIdx.x; key < chunks.keys; key += kThreads) {
    tallies[blockIdx.x * chunks.keys + key] = own[key];
  }
}

__global__ void place_chunks(GroupSizes ids, const Chunks chunks, const int* tallies,
                             const Placer place, int* sizes) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan;
  __shared__ int next[Chunks::kMostKeys];  // the row of this chunk's next slot with that key
  __shared__ uint4 vectors[kThreads / 4];
  const int experts = chunks.keys - 1, first = blockIdx.x * chunks.each, thread = threadIdx.x;
  auto key_at = [&](int slot) { return slot < chunks.end() ? key_of(ids[slot], experts) : ~0u; };
  follow_earlier_kernels();
  unsigned key = key_at(first + thread);

  for (int own = thread, rows = 0; own - thread < chunks.keys; own += kThreads) {
    int size = 0, earlier = 0, start, total;
#pragma unroll 32
    for (int chunk = 0; chunk < (own < chunks.keys ? chunks.count : 0); ++chunk) {
      const int tally = tallies[chunk * chunks.keys + own];
      size += tally, earlier += chunk < static_cast<int>(blockIdx.x) ? tally : 0;
    }
    Scan(scan).ExclusiveSum(size, start, total);
    if (own < chunks.keys) next[own] = rows + start + earlier;
    if (own < experts && blockIdx.x == 0) sizes[own] = size;
    rows += total;
    __syncthreads();
  }

  // In each round a slot counts those before it that have its key.
  auto* keys = reinterpret_cast<unsigned*>(vectors);
  for (int slot = first + thread; slot - thread < chunks.end(); slot += kThreads) {
    const unsigned following = key_at(slot + kThreads);
    keys[thread] = key;
    __syncthreads();
    int row = key != ~0u ? next[key] : 0;
#pragma unroll 8
    for (int i = 0; i < thread / 4; ++i) {
      const uint4 v = vectors[i];
      row += (v.x == key) + (v.y == key) + (v.z == key) + (v.w == key);
    }
    for (int i = thread / 4 * 4; i < thread; ++i) row += keys[i] == key;
    __syncthreads();
    if (key != ~0u) {
      atomicAdd(&next[key], 1);
      place(slot, row, key < static_cast<unsigned>(experts));
    }
    key = following;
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
  if (const Chunks chunks(slots, experts); chunks.suit()) {
    return chunks.count * chunks.keys * sizeof(int);
  }
  size_t bytes = 0;
  sort_pairs(queue, nullptr, bytes, nullptr, nullptr, nullptr, nullptr, slots, experts);
  return kArrays * array_bytes(slots) + bytes;
}

void sort(const Queue& queue, const Sort& sort, const Stack& scratch, Counters& counters) {
  const auto& [ids, weights, slots, rows, sizes, row_weights] = sort;
  const int count = ids.rows * ids.columns, experts = sizes.columns;
  const GroupSizes values{ids.data, ids.dtype == DType::kInt64};
  auto ints = [](const Stack& x) { return static_cast<int*>(x.data); };
  const Placer place{ints(slots), ints(rows), static_cast<int>(slots.columns), weights,
                     row_weights};
  if (count + experts == 0) return;
  if (count <= kFewSlots) {
    return launch_early(sort_few, kTeam * (count + experts), queue, values, count, experts, place,
                        ints(sizes), counters.to_zero());
  }
  if (const Chunks chunks(count, experts); chunks.suit()) {
    const int threads = chunks.count * kThreads;
    launch_early(tally_chunks, threads, queue, values, chunks, ints(scratch), counters.to_zero());
    return launch_early(place_chunks, threads, queue, values, chunks, ints(scratch), place,
                        ints(sizes));
  }
  auto array = [&](int i) {
    return scratch.at(0, 0, i * array_bytes(count) / size_of(scratch.dtype));
  };
  auto* keys = static_cast<unsigned*>(array(0));
  auto* sorted_keys = static_cast<unsigned*>(array(1));
  auto* unsorted_slots = static_cast<int*>(array(2));
  auto* sorted_slots = static_cast<int*>(array(3));
  size_t bytes = scratch.columns * size_of(scratch.dtype) - kArrays * array_bytes(count);

  launch(make_keys, count, queue, values, count, experts, keys, unsorted_slots);
  sort_pairs(queue, array(kArrays), bytes, keys, sorted_keys, unsorted_slots, sorted_slots, count,
             experts);
  launch(invert_and_count, count + experts, queue, sorted_keys, sorted_slots, count, experts, place,
         ints(sizes));
}

}  // namespace grouped_gemm::routing
