// Runs the kernel's tile scheduler on the host, with a few threads as the lanes of a warp.
#include <barrier>
#include <numeric>
#include <thread>
#include <vector>

#include "cutlass_extensions/kernel/config.hpp"
#include "cutlass_extensions/scheduler/cursor.hpp"

using namespace grouped_gemm;

namespace {

struct Trap {};

struct ThreadLanes {
  static constexpr int kCount = 5;
  static inline thread_local int lane;
  static inline std::barrier<> barrier{kCount};
  static inline int64_t posted[kCount];

  static std::vector<int64_t> exchange(int64_t value) {
    posted[lane] = value;
    barrier.arrive_and_wait();
    std::vector<int64_t> all(posted, posted + kCount);
    barrier.arrive_and_wait();
    return all;
  }

  static int index() { return lane; }
  static int broadcast(int value, int from) { return exchange(value).at(from); }

  static int last(bool holds) {
    const auto all = exchange(holds);
    int found = kCount - 1;
    while (found >= 0 && !all[found]) --found;
    return found;
  }

  template <class T>
  static T inclusive_sum(T value) {
    const auto all = exchange(value);
    return std::accumulate(all.begin(), all.begin() + lane + 1, T{});
  }

  static void require(bool holds) {
    if (last(!holds) >= 0) throw Trap{};
  }
};

template <Product product>
int walk(const Extents& extents, const GroupSizes& sizes, int first, int stride, Tile* tiles) {
  using Config = KernelConfig<short, short, product>;
  const Tiling<Config> tiling{extents};
  Cursor<Config, ThreadLanes> cursor(tiling, sizes);
  for (int count = 0;; ++count) {
    const Tile tile = cursor.seek(first + count * stride);
    if (tile.width == 0) return count;
    if (first + count * stride >= tiling.most_tiles()) return -2;
    if (ThreadLanes::lane == 0) tiles[count] = tile;
  }
}

}  // namespace

extern "C" int column_tile(int size, int column, int width) {
  return Tiling<KernelConfig<short, short, Product::kWeightsNK>>::column_tile(
      {0, 0, size, 0, column, width, 0, 0});
}

extern "C" int best_width(int rows, int features, int clusters) {
  using Config = KernelConfig<short, short, Product::kWeightsNK, Operand::kNone, Format::kInt4>;
  return Tiling<Config>{{1, rows, features}}.best_width(clusters);
}

// Writes tiles first, first + stride, ... and returns their number; -1 where the kernel would trap.
extern "C" int schedule(int ragged_depth, const int64_t* sizes, int groups, int rows, int features,
                        int shared, int skip_zero_tiles, int first, int stride, Tile* tiles) {
  const Extents extents{groups, rows, features, shared, skip_zero_tiles != 0};
  const auto run = ragged_depth ? walk<Product::kWeightGradient> : walk<Product::kWeightsNK>;
  int counts[ThreadLanes::kCount];
  std::vector<std::thread> lanes;
  for (int lane = 0; lane < ThreadLanes::kCount; ++lane) {
    lanes.emplace_back([&, lane] {
      ThreadLanes::lane = lane;
      try {
        counts[lane] = run(extents, {sizes, true}, first, stride, tiles);
      } catch (Trap) {
        counts[lane] = -1;
      }
    });
  }
  for (auto& lane : lanes) lane.join();
  return counts[0];
}
