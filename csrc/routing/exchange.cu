#include "routing/exchange.hpp"
#include "routing/portable.cuh"

namespace grouped_gemm::routing {
namespace {

constexpr int kHeadWords = 2;

// A place's note, in words: its ids, and then the bits of its weights.
GG_HOST_DEVICE int note_words(const Notes& notes) {
  return notes.ids.columns * (1 + size_of(notes.weights.dtype) / sizeof(int));
}

__device__ int* head_of(const Inboxes& inboxes, int owner, int sender) {
  return reinterpret_cast<int*>(inboxes.addresses[owner]) + kHeadWords * sender;
}

__global__ void write_notes(const Inboxes inboxes, const Notes notes) {
  const GroupSizes ids{notes.ids.data, notes.ids.dtype == DType::kInt64};
  const int top_k = notes.ids.columns, words = note_words(notes), ranks = inboxes.ranks;
  const int64_t tokens = notes.ids.rows, sent = tokens <= inboxes.room ? tokens : 0;
  auto expert = [&](int64_t token, int j) -> int {
    return key_of(ids[token * top_k + j], notes.experts * ranks);
  };
  follow_earlier_kernels();
  for (int64_t rank = first_item(); rank < ranks; rank += item_stride()) {
    int* head = head_of(inboxes, rank, inboxes.rank);
    head[0] = *notes.tag, head[1] = tokens;
  }
  for (int64_t i = first_item(); i < sent * words; i += item_stride()) {
    const int64_t token = i / words, at = int64_t{inboxes.rank} * inboxes.room * words + i;
    const int j = i - token * words;
    const int* weights = static_cast<const int*>(notes.weights.data) + token * (words - top_k);
    const int word = j < top_k ? expert(token, j) : weights[j - top_k];
    for (int rank = 0; rank < ranks; ++rank) head_of(inboxes, rank, ranks)[at] = word;
  }
  for (int64_t i = first_item(); i < tokens * ranks; i += item_stride()) {
    const int64_t token = i / ranks;
    const int rank = i - token * ranks;
    bool goes = false;
    for (int j = 0; j < top_k; ++j) goes |= expert(token, j) / notes.experts == rank;
    static_cast<int*>(notes.places.data)[i] = goes && sent ? rank * inboxes.room + token : -1;
  }
}

__global__ void copy_notes(const Inboxes inboxes, const Notes notes, int* heads) {
  const int top_k = notes.ids.columns, words = note_words(notes), ranks = inboxes.ranks;
  follow_earlier_kernels();
  const int* const inbox = head_of(inboxes, inboxes.rank, 0);
  for (int64_t i = first_item(); i < kHeadWords * ranks; i += item_stride()) {
    if (heads) heads[i] = inbox[i];
    if (!heads && i % kHeadWords == 0 && inbox[i] != *notes.tag) {
      fail(
          "grouped_gemm: ranks %lld and %lld are calling different layers; expected every rank to "
          "make the same calls\n",
          inboxes.rank, i / kHeadWords);
    }
  }
  // Each place has one more item, for itself.
  for (int64_t i = first_item(); i < notes.ids.rows * (words + 1); i += item_stride()) {
    const int place = i / (words + 1), j = i - int64_t{place} * (words + 1);
    const int sender = place / inboxes.room, tokens = inbox[kHeadWords * sender + 1];
    const bool came = place - sender * inboxes.room < tokens && tokens <= inboxes.room;
    const int* note = inbox + kHeadWords * ranks + int64_t{place} * words;
    auto own = [&](int slot) {
      const int id = came ? note[slot] - inboxes.rank * notes.experts : -1;
      return id >= 0 && id < notes.experts ? id : -1;
    };
    if (j < top_k) {
      static_cast<int*>(notes.ids.data)[int64_t{place} * top_k + j] = own(j);
    } else if (j < words) {
      const int64_t at = int64_t{place} * (words - top_k) + j - top_k;
      static_cast<int*>(notes.weights.data)[at] = came ? note[j] : 0;
    } else {
      bool stays = false;
      for (int slot = 0; slot < top_k; ++slot) stays |= own(slot) >= 0;
      static_cast<int*>(notes.places.data)[place] = stays ? place : -1;
    }
  }
}

// It goes row by row, so that each is read once. `x` counts its columns and its stride in Units, of
// which a thread takes kEach.
constexpr int kEach = 4;

template <class Unit>
__global__ void __launch_bounds__(kThreads, 4)
    write_rows(const Inboxes inboxes, int64_t offset, const Stack x, const Stack places) {
  const unsigned room = inboxes.room;
  const int width = x.columns, team = divide_up(width, kEach);
  follow_earlier_kernels();
  for (int64_t i = first_item(); i < x.rows * team; i += item_stride()) {
    const int64_t row = i / team;
    const int first = i - row * team;
    const int* own = static_cast<const int*>(places.data) + row * places.columns;
    if (places.columns == 1 && *own < 0) continue;
    const Unit* from = static_cast<const Unit*>(x.data) + row * x.row_stride;
    Unit values[kEach];
#pragma unroll
    for (int n = 0; n < kEach; ++n)
      values[n] = read_once(from[lesser(first + n * team, width - 1)]);
    for (int j = 0; j < places.columns; ++j) {
      if (own[j] < 0) continue;
      const unsigned rank = own[j] / room, place = own[j] + (inboxes.rank - rank) * room;
      Unit* to = reinterpret_cast<Unit*>(inboxes.addresses[rank] + offset) + int64_t{place} * width;
#pragma unroll
      for (int n = 0; n < kEach; ++n) {
        if (first + n * team < width) to[first + n * team] = values[n];
      }
    }
  }
}

}  // namespace

void send_notes(const Queue& queue, const Inboxes& inboxes, const Notes& notes) {
  const int64_t items = notes.ids.rows * std::max(note_words(notes), inboxes.ranks);
  launch_early(write_notes, std::max<int64_t>(items, 1), queue, inboxes, notes);
}

void read_notes(const Queue& queue, const Inboxes& inboxes, const Notes& notes, int* heads) {
  const int64_t items = notes.ids.rows * (note_words(notes) + 1);
  launch_early(copy_notes, std::max<int64_t>(items, 1), queue, inboxes, notes, heads);
}

void push_rows(const Queue& queue, const Inboxes& inboxes, int64_t offset, const Stack& x,
               const Stack& places) {
  const int64_t width = x.columns * size_of(x.dtype), stride = x.row_stride * size_of(x.dtype);
  auto in = [&](auto unit) {
    Stack units = x;
    units.columns = width / sizeof(unit), units.row_stride = stride / sizeof(unit);
    launch_early(write_rows<decltype(unit)>, x.rows * divide_up(units.columns, kEach), queue,
                 inboxes, offset, units, places);
  };
  const uintptr_t bytes = reinterpret_cast<uintptr_t>(x.data) | width | stride;
  bytes % 16 == 0 ? in(uint4{}) : bytes % 4 == 0 ? in(uint32_t{}) : in(uint8_t{});
}

}  // namespace grouped_gemm::routing
