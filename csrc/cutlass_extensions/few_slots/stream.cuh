// One warp's product of a strip of weights and one vector, a chunk of the depth at a time. The
// weights go from memory straight into the registers of mma.sync, all of whose columns are the
// same.
#pragma once

#include "cutlass_extensions/fp8/run.cuh"
#include "cutlass_extensions/quantized/warp_mainloop.cuh"

namespace grouped_gemm::few_slots {

inline constexpr int kLoads = 4;  // of 16 bytes, by each lane for each chunk

// A stack of matrices [N, K] in any format. For a plain one, `packed` gives only the shape.
struct Weights {
  QuantizedWeights packed;
  int64_t matrix_bytes, row_bytes;  // of a plain one
};

// Where a warp's lanes hand each other a chunk's vector and scales.
struct Exchange {
  uint4 vector[32], scales[32];
  uint32_t zeros[32];
};

__device__ inline int lane() { return threadIdx.x % 32; }

// For what is read once, and would only push the vectors out of L1.
__device__ inline uint4 stream_in(const char* from) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}

// Likewise for a lane's part of a piece that has its words apart.
__device__ inline uint4 stream_words_in(const char* from) {
  auto word = [&](int i) {
    uint32_t v;
    asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(v) : "l"(from + 128 * i));
    return v;
  };
  return {word(0), word(1), word(2), word(3)};
}

template <class Element>
__device__ __forceinline__ void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                             uint32_t b1) {
  WarpMma<Element>::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b0, b1, c[0], c[1], c[2],
                        c[3]);
}

// Past the depth, a chunk's vector is zeros and its weights are finite.
template <class Element, Format format>
class Chunk {
  using Unpack = Unpacker<Element, format>;

 public:
  static constexpr int kDepth = kLoads * Unpack::kPieceDepth;

  __device__ __forceinline__ void load_weights(const Weights& from, int matrix, int index, int k) {
    const QuantizedWeights& w = from.packed;
    const int64_t strip = w.strip(matrix, index);
    const char* values =
        w.values + strip * w.pieces * kPieceBytes + (Unpack::kByWord ? 4 : 16) * lane();
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const char* piece = values + lesser(k / Unpack::kPieceDepth + i, w.pieces - 1) * kPieceBytes;
      pieces_[i] = Unpack::kByWord ? stream_words_in(piece) : stream_in(piece);
    }
    // Those of each run of the smallest group's depth, though several may be the same.
    constexpr int kParts = Unpack::kGroupBytes / 16;
    const int group = w.group(k + lesser(lane() / kParts * Unpack::kSmallestGroup, kDepth - 1));
    scales_ = *reinterpret_cast<const uint4*>(Unpack::group_scales(w, strip, group) +
                                              16 * (lane() % kParts));
    if (!Unpack::kFixedGroup && w.zeros) {
      zeros_ = reinterpret_cast<const uint32_t*>(w.zeros +
                                                 (strip * w.groups + group) * kStrip)[lane() % 4];
    }
  }

  __device__ __forceinline__ void load_vector(const Element* vector, int k, int depth) {
    const bool inside = 8 * lane() < lesser(kDepth, depth - k);
    vector_ = inside ? __ldcg(reinterpret_cast<const uint4*>(vector + k) + lane()) : uint4{};
  }

  // Replaces the vector by its FP8 values, which 16 bits hold exactly.
  __device__ __forceinline__ void cast_vector(const fp8::LineScale& scale) {
    auto round = [&](uint32_t& pair) { pair = fp8::round_pair<Element>(pair, scale); };
    round(vector_.x), round(vector_.y), round(vector_.z), round(vector_.w);
  }

  __device__ __forceinline__ void multiply(const Weights& from, Exchange& shared,
                                           float (&sums)[4]) const {
    __syncwarp();
    shared.vector[lane()] = vector_, shared.scales[lane()] = scales_;
    if (!Unpack::kFixedGroup && from.packed.zeros) shared.zeros[lane()] = zeros_;
    __syncwarp();
    if constexpr (Unpack::kHasLean) {
      if (__all_sync(~0u, Unpack::is_lean(scales_))) {
        return multiply<Unpack::kSmallestGroup, true>(shared, false, sums);
      }
    }
    if (Unpack::kFixedGroup || 1 << from.packed.group_shift < 128) {
      multiply<Unpack::kSmallestGroup>(shared, from.packed.zeros, sums);
    } else if constexpr (!Unpack::kFixedGroup) {
      multiply<128>(shared, from.packed.zeros, sums);
    }
  }

  __device__ static float factor(const Weights& from, int matrix, int index, int which) {
    return Unpack::factor(from.packed, from.packed.strip(matrix, index), which);
  }

 private:
  template <int GroupDepth, bool Lean = false>
  __device__ __forceinline__ void multiply(const Exchange& shared, bool has_zeros,
                                           float (&sums)[4]) const {
    Unpack unpacker;
    uint32_t b[4];
    float odd[4] = {};  // so that each MMA need not wait for the one before it
#pragma unroll
    for (int k = 0; k < kDepth; k += kSliceDepth) {
      const int run = k / Unpack::kSmallestGroup, half = k / kSliceDepth % 2;
      if (k % GroupDepth == 0) {
        unpacker.template set_group<Lean>(
            reinterpret_cast<const char*>(shared.scales) + run * Unpack::kGroupBytes,
            reinterpret_cast<const int8_t*>(shared.zeros) + run * kStrip, has_zeros);
      }
      if (half == 0) {
        cute::SM75_U32x4_LDSM_N::copy(
            reinterpret_cast<const cute::uint128_t&>(shared.vector[k / 8 + lane() / 8]), b[0], b[1],
            b[2], b[3]);
      }
      uint32_t a[4];
      unpacker.template slice<Lean>(pieces_[k / Unpack::kPieceDepth],
                                    k % Unpack::kPieceDepth / kSliceDepth, a);
      multiply_add<Element>(half ? odd : sums, a, b[2 * half], b[2 * half + 1]);
    }
    sums[0] += odd[0], sums[2] += odd[2];
  }

  uint4 pieces_[kLoads], scales_, vector_;
  uint32_t zeros_;
};

// A lane holds 8 depths in a row, which is not the MMA's order. The vector's are in the same one.
template <class Element>
class Chunk<Element, Format::kPlain> {
 public:
  static constexpr int kDepth = kLoads / 2 * 32;

  __device__ __forceinline__ void load_weights(const Weights& from, int matrix, int index, int k) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int row = lesser(index * kStrip + lane() / 4 + i % 2 * 8, from.packed.features - 1);
      const int at = k + i / 2 * 32 + lane() % 4 * 8;
      const char* line = from.packed.values + matrix * from.matrix_bytes + row * from.row_bytes;
      weights_[i] = at < from.packed.depth ? stream_in(line + 2 * int64_t{at}) : uint4{};
    }
  }

  __device__ __forceinline__ void load_vector(const Element* vector, int k, int depth) {
#pragma unroll
    for (int i = 0; i < kLoads / 2; ++i) {
      const int at = k + i * 32 + lane() % 4 * 8;
      vector_[i] = at < depth ? __ldcg(reinterpret_cast<const uint4*>(vector + at)) : uint4{};
    }
  }

  __device__ __forceinline__ void multiply(const Weights&, Exchange&, float (&sums)[4]) const {
#pragma unroll
    for (int i = 0; i < kLoads / 2; ++i) {
      const uint4 &low = weights_[2 * i], &high = weights_[2 * i + 1], &b = vector_[i];
      multiply_add<Element>(sums, {low.x, high.x, low.y, high.y}, b.x, b.y);
      multiply_add<Element>(sums, {low.z, high.z, low.w, high.w}, b.z, b.w);
    }
  }

  __device__ static float factor(const Weights&, int, int, int) { return 1; }

 private:
  uint4 weights_[kLoads], vector_[kLoads / 2];
};

}  // namespace grouped_gemm::few_slots
