// Eight 16-bit values, as they lie in a row of a matrix.
#pragma once

#include "cutlass_extensions/epilogue/staging.cuh"

namespace grouped_gemm {

inline constexpr int kVector = 8;
using Floats = float[kVector];

struct alignas(16) Vector {
  uint32_t words[4];

  template <class Element>
  __device__ __forceinline__ static Vector from(const Floats& values) {
    Vector result;
#pragma unroll
    for (int i = 0; i < 4; ++i) result.words[i] = pack<Element>(values[2 * i], values[2 * i + 1]);
    return result;
  }

  template <class Element>
  __device__ __forceinline__ void to(Floats& values) const {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      values[i] = static_cast<float>(Element::bitcast(words[i / 2] >> i % 2 * 16));
    }
  }
};

// The low halves of two words, and their high halves.
inline constexpr int kLowHalves = 0x5410, kHighHalves = 0x7632;

// Replaces 16 consecutive values by the even ones and the odd ones.
__device__ __forceinline__ void deinterleave(Vector& first, Vector& second) {
  const Vector both[2] = {first, second};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t* words = &both[i / 2].words[i % 2 * 2];
    first.words[i] = __byte_perm(words[0], words[1], kLowHalves);
    second.words[i] = __byte_perm(words[0], words[1], kHighHalves);
  }
}

__device__ __forceinline__ void interleave(Vector& even, Vector& odd) {
  Vector both[2];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint32_t* words = &both[i / 2].words[i % 2 * 2];
    words[0] = __byte_perm(even.words[i], odd.words[i], kLowHalves);
    words[1] = __byte_perm(even.words[i], odd.words[i], kHighHalves);
  }
  even = both[0];
  odd = both[1];
}

// These are predicated by hand. An `if` becomes a branch, and with one warp to a scheduler nothing
// hides that.
__device__ __forceinline__ void load_if(bool wanted, const uint16_t* from, Vector& v) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(v.words[0]), "+r"(v.words[1]), "+r"(v.words[2]), "+r"(v.words[3])
               : "l"(from), "r"(int{wanted}));
}

__device__ __forceinline__ void store_if(bool wanted, uint16_t* to, const Vector& v) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.u32 [%4], {%0, %1, %2, %3}; }" ::"r"(
          v.words[0]),
      "r"(v.words[1]), "r"(v.words[2]), "r"(v.words[3]), "l"(to), "r"(int{wanted}));
}

// A contiguous matrix of 16-bit values in global memory, whose width is a multiple of 8.
struct Rows {
  uint16_t* data;  // null if it is not wanted
  int width;

  __device__ __forceinline__ Vector load_if(bool inside, int row, int column) const {
    Vector v = {};
    grouped_gemm::load_if(inside, at(row, column), v);
    return v;
  }

  __device__ __forceinline__ void store_if(bool inside, int row, int column,
                                           const Vector& v) const {
    grouped_gemm::store_if(inside && data, at(row, column), v);
  }

  __device__ __forceinline__ uint16_t* at(int row, int column) const {
    return data + int64_t{row} * width + column;
  }
};

}  // namespace grouped_gemm
