// Stands in for one of the tile iterators of CUTLASS's multistage mainloop, and reads the rows of
// its operand from the tokens. CUTLASS's own gathering iterator loads an index for every access.
#pragma once

#include <cutlass/fast_math.h>
#include <cutlass/layout/matrix.h>

#include <type_traits>

namespace grouped_gemm {

struct TokenSource {
  const char* data;
  unsigned row_bytes;
  cutlass::FastDivmod top_k;
};

// CUTLASS's kernel gives an iterator only a pointer and a stride, so the rest comes this way.
__device__ inline TokenSource& token_source() {
  __shared__ alignas(TokenSource) char storage[sizeof(TokenSource)];
  return reinterpret_cast<TokenSource&>(storage);
}

// The rows lie along the depth, as in a weight gradient, or else across it.
template <class Stock, bool kAlongDepth>
class GatherIterator {
 public:
  using Element = typename Stock::Element;
  using Layout = typename Stock::Layout;
  using ThreadMap = typename Stock::ThreadMap;
  using AccessType = typename Stock::AccessType;
  static constexpr int kAccessesPerVector = 1;

  // The pointer is to the problem's first slot, and the stride is its first column.
  __device__ GatherIterator(Layout layout, Element* slots, cutlass::MatrixCoord extent, int thread,
                            cutlass::MatrixCoord offset)
      : slots_(reinterpret_cast<const int*>(slots)) {
    const auto own = ThreadMap::initial_offset(thread);
    const int rows = extent[!kRowMajor], columns = extent[kRowMajor];
    const int row = offset[!kRowMajor] + own.strided(),
              column = offset[kRowMajor] + own.contiguous();
    // As in the other operand, the first tile is the short one.
    step_ = ((kAlongDepth ? rows : columns) - 1) % kDepth + 1;
    column_ = layout.stride(0) + column;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      inside_ |= (column + i * ThreadMap::Delta::kContiguous < columns) << i;
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int mine = row + i * ThreadMap::Delta::kStrided;
      const bool exists = mine < (kAlongDepth ? step_ : rows);
      lines_[i] = line(exists ? slots_[mine] : 0);
      if (!kAlongDepth) inside_ = (inside_ & ~(1 << i)) | exists << i;
      if (exists && (kAlongDepth || column < step_)) valid_ |= kAlongDepth ? inside_ : 1 << i;
    }
    if (kAlongDepth) {
      slots_ += row + step_;
      left_ = rows - row - step_;
      next_ = left_ > 0 ? *slots_ : 0;
    }
  }

  // To the next tile. Along the depth, each slot is loaded a tile ahead of its use.
  __device__ void add_tile_offset(const cutlass::MatrixCoord&) {
    if (kAlongDepth) {
      lines_[0] = line(next_);
      slots_ += kDepth, left_ -= kDepth;
      next_ = left_ > 0 ? *slots_ : 0;
    } else {
#pragma unroll
      for (auto& each : lines_) each += step_;
      step_ = kDepth;
    }
    valid_ = inside_;
  }

  __device__ void clear_mask(bool clear) {
    if (clear) valid_ = inside_ = 0;
  }
  __device__ void set_iteration_index(int index) { index_ = index; }
  __device__ void operator++() { ++index_; }
  __device__ bool valid() const { return valid_ >> index_ & 1; }

  __device__ const AccessType* get() const {
    const Element* line = lines_[index_ / kColumns];
    return reinterpret_cast<const AccessType*>(line +
                                               index_ % kColumns * ThreadMap::Delta::kContiguous);
  }

 private:
  static constexpr bool kRowMajor = std::is_same_v<Layout, cutlass::layout::RowMajor>;
  static constexpr int kRows = ThreadMap::Iterations::kStrided;
  static constexpr int kColumns = ThreadMap::Iterations::kContiguous;
  static constexpr int kDepth =
      kAlongDepth ? ThreadMap::Shape::kStrided : ThreadMap::Shape::kContiguous;
  static_assert((kAlongDepth ? kRows : kColumns) == 1, "a thread has one place along the depth");

  __device__ const Element* line(int slot) const {
    const TokenSource& source = token_source();
    const uint64_t token = static_cast<unsigned>(source.top_k.div(slot));
    return reinterpret_cast<const Element*>(source.data + token * source.row_bytes) + column_;
  }

  const Element* lines_[kRows];
  const int* slots_;
  int column_, step_, left_ = 0, next_ = 0, index_ = 0;
  unsigned inside_ = 0, valid_ = 0;  // a bit for each access: in any tile, and in this one
};

}  // namespace grouped_gemm
