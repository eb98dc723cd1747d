// An epilogue's last step, for elementwise work: rounds the tile, transposes it through the staging
// buffers, and shows it to a Visitor row by row. The visitor reads and writes global memory itself.
//
// In the output's own layout, 16-byte vectors serve every order of gate and up, and the loop stays
// rolled: the code stays small although the activation is chosen at run time.
#pragma once

#include "cutlass_extensions/epilogue/staging.cuh"
#include "cutlass_extensions/epilogue/vector.cuh"
#include "cutlass_extensions/mainloop/accumulator.cuh"

namespace grouped_gemm {

// A thread sees features 8 * row_lane() to 8 * row_lane() + 7 of each slab, in every 16th row.
inline constexpr int kRowLanes = 8, kRowsAtOnce = kWarpgroupThreads / kRowLanes;
inline constexpr int kRowTurns = Staging::kRows / kRowsAtOnce;
__device__ inline int row_lane() { return threadIdx.x % kRowLanes; }

// The visitor is made from (params, activation, tile, row, end), and then called with (row, turn,
// vectors) for each of the thread's rows, by whole warps. Rows from `end` on are not the tile's.
// `turn` is a constant that cycles, so that each turn can load ahead into registers of its own.
template <class Config, class Visitor>
struct RowStore {
  using Params = typename Visitor::Params;
  // Under a short product the epilogue sets the pace, so both consumers may be in it at once.
  static constexpr bool kTakesTurns = false;
  // Consumers that hold a slab each exchange halves, so that each sees whole rows.
  static constexpr bool kExchanges = Config::kCooperates;
  static constexpr int kMaxRows = Config::kMaxWidth / Config::kTileConsumers;
  static_assert(Config::kRagged == Ragged::kRows && Config::kWidthStep % Staging::kRows == 0);

  // The rounded tile. It frees half of the accumulator's registers for the visitor, and is the same
  // for every width, so that the visitor is compiled once.
  struct Held {
    uint32_t pairs[2][kMaxRows / 4];  // by slab, or by the consumer that it is for
    int width;
  };

  template <class Acc>
  __device__ __forceinline__ static void store(const Params&, const Tile&, const Acc& acc,
                                               Held& held, Staging&, int) {
    constexpr int kRows = Acc::kWidth / Config::kTileConsumers;
    held = {{}, kRows};
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const float* values =
            &acc.values[!kExchanges * part][kExchanges * part * kRows / 2 + 2 * i];
        held.pairs[part][i] = pack<typename Config::Element>(values[0], values[1]);
        cute::warpgroup_fence_operand(held.pairs[part][i]);
      }
    }
  }

  __device__ __forceinline__ static void store_held(const Params& params, const Tile& tile,
                                                    const Held& held, Staging& staging,
                                                    int consumer) {
    constexpr int kBoxBytes = Staging::kRows * kLineBytes;
    if constexpr (kExchanges) asm volatile("" : "+r"(consumer));  // as StagedStore's first_box
    char* buffer = staging.buffers[consumer];
    const int line = threadIdx.x % kWarpgroupThreads / kRowLanes;
    const int own = tile.column + kExchanges * consumer * held.width;
    const int first = tile.start + own + line,
              end = tile.start + lesser(tile.size, own + held.width);
    params.activation.specialise([&](const auto& activation) __attribute__((always_inline)) {
      Visitor visitor(params, activation, tile, first, end);
#pragma unroll 1
      for (int column = 0; column < held.width; column += Staging::kRows) {
        Staging::sync<kExchanges>(consumer);  // all have read the rows before
#pragma unroll
        for (int from = 0; from < kMaxRows; from += 16) {
          if (from / Staging::kRows * Staging::kRows != column) continue;
#pragma unroll
          for (int part = 0; part < 2; ++part) {
            char* box = kExchanges ? staging.buffers[part] + consumer * kBoxBytes
                                   : buffer + part * kBoxBytes;
            store_transposed(box + from % Staging::kRows * kLineBytes, &held.pairs[part][from / 4]);
          }
        }
        Staging::sync<kExchanges>(consumer);
#pragma unroll
        for (int turn = 0; turn < kRowTurns; ++turn) {
          const char* at =
              buffer + swizzled(line, 16 * row_lane()) + turn * kRowsAtOnce * kLineBytes;
          const Vector vectors[2] = {load_shared(at), load_shared(at + kBoxBytes)};
          visitor(first + column + turn * kRowsAtOnce, turn, vectors);
        }
      }
    });
  }

 private:
  // Volatile, like the barriers and the stores, so that it keeps its place among them.
  __device__ __forceinline__ static Vector load_shared(const char* from) {
    Vector v;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.words[0]), "=r"(v.words[1]), "=r"(v.words[2]), "=r"(v.words[3])
                 : "r"(cute::cast_smem_ptr_to_uint(from)));
    return v;
  }
};

}  // namespace grouped_gemm
