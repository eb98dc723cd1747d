// Instantiates and launches CUTLASS's grouped kernel.
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/gemm/kernel/default_gemm_grouped.h>

#include "cutlass_extensions/mainloop/gather_iterator.cuh"
#include "grouped_gemm/cutlass/product.hpp"
#include "grouped_gemm/runtime/persistent.hpp"

namespace grouped_gemm::sm80 {

// At a depth of 0, CUTLASS's mainloop would prefetch out of bounds. Skipping it leaves zeros.
template <class Mma>
struct SkipEmptyDepth : Mma {
  using Mma::Mma;

  template <class... Operands>
  __device__ __forceinline__ void operator()(int iterations, Operands&... operands) {
    if (iterations > 0) Mma::operator()(iterations, operands...);
  }
};

enum class Gathered { kNone, kA, kB };

// The mainloop, with a gathering iterator for that operand.
template <class Mma, Gathered gathered, bool kAlongDepth>
struct Gathering {
  template <class Stock, Gathered operand>
  using Iterator =
      std::conditional_t<gathered == operand, GatherIterator<Stock, kAlongDepth>, Stock>;
  using Type = cutlass::gemm::threadblock::MmaMultistage<
      typename Mma::Shape, Iterator<typename Mma::IteratorA, Gathered::kA>,
      typename Mma::SmemIteratorA, Mma::kCacheOpA, Iterator<typename Mma::IteratorB, Gathered::kB>,
      typename Mma::SmemIteratorB, Mma::kCacheOpB, typename Mma::ElementC, typename Mma::LayoutC,
      typename Mma::Policy, kTile.stages>;
};

template <class Mma, bool kAlongDepth>
struct Gathering<Mma, Gathered::kNone, kAlongDepth> {
  using Type = Mma;
};

template <int M, int N, int K>
using Shape = cutlass::gemm::GemmShape<M, N, K>;

// What multiplies: the tensor cores from sm_80 on, in 16 bits or in TF32.
template <class Element_>
struct Ampere {
  using Element = Element_;
  using Unit = cutlass::arch::OpClassTensorOp;
  using Arch = cutlass::arch::Sm80;
  static constexpr int kVectorBytes = 16, kStages = kTile.stages;
  static constexpr int kDepth = kTile.depth * 2 / sizeof(Element);
  using Block = Shape<kTile.rows, kTile.columns, kDepth>;
  using Warp = Shape<64, 64, kDepth>;
  using Instruction = Shape<16, 8, kDepth / 2>;
};

// Those of sm_75, which has no cp.async and 64 KB of shared memory.
struct Turing : Ampere<cutlass::half_t> {
  using Arch = cutlass::arch::Sm75;
  static constexpr int kStages = 2;
  using Instruction = Shape<16, 8, 8>;
};

// Any GPU's fp32 units, which round no input.
struct Scalar {
  using Element = float;
  using Unit = cutlass::arch::OpClassSimt;
  using Arch = cutlass::arch::Sm50;
  static constexpr int kVectorBytes = sizeof(float), kStages = 2;
  using Block = Shape<128, 128, 8>;
  using Warp = Shape<32, 64, 8>;
  using Instruction = Shape<1, 1, 1>;
};

template <class On, class Output, class LayoutA, class LayoutB, Gathered gathered>
struct GroupedKernel {
  using Element = typename On::Element;
  static constexpr auto kPlain = cutlass::ComplexTransform::kNone;
  static constexpr int kVector = On::kVectorBytes / sizeof(Element);

  using Stock = typename cutlass::gemm::kernel::DefaultGemmGrouped<
      Element, LayoutA, kPlain, kVector, Element, LayoutB, kPlain, kVector, Output,
      cutlass::layout::RowMajor, float, typename On::Unit, typename On::Arch, typename On::Block,
      typename On::Warp, typename On::Instruction,
      cutlass::epilogue::thread::LinearCombination<Output, On::kVectorBytes / sizeof(Output), float,
                                                   float>,
      cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle, On::kStages>::GemmKernel;
  static constexpr bool kTransA = std::is_same_v<LayoutA, cutlass::layout::ColumnMajor>;
  using Type = cutlass::gemm::kernel::GemmGrouped<
      SkipEmptyDepth<typename Gathering<typename Stock::Mma, gathered, kTransA>::Type>,
      typename Stock::Epilogue, typename Stock::ThreadblockSwizzle, Stock::kGroupScheduleMode>;
  // The visitor's empty storage adds a few bytes.
  static_assert(sizeof(typename Type::SharedStorage) <=
                kTile.shared_bytes() * On::kStages / kTile.stages + 128);
};

template <class K>
struct KernelParams {
  typename K::Params stock;
  TokenSource tokens;
};

template <class K, bool kGathers>
__global__ void __launch_bounds__(K::kThreadCount)
    cutlass_grouped_gemm(const KernelParams<K> params) {
  extern __shared__ __align__(128) char shared[];
  if (kGathers) {
    if (threadIdx.x == 0) token_source() = params.tokens;
    __syncthreads();
  }
  K()(params.stock, *reinterpret_cast<typename K::SharedStorage*>(shared));
}

template <class On, class Output, class LayoutA, class LayoutB, Gathered gathered = Gathered::kNone>
void launch(const Problem& problem, const Gather& gather, const Arguments& from) {
  using Element = typename On::Element;
  using K = typename GroupedKernel<On, Output, LayoutA, LayoutB, gathered>::Type;
  static_assert(sizeof(cutlass::gemm::GemmCoord) == sizeof(from.shapes[0]));
  const float beta = problem.accumulate || problem.bias.data;
  const typename K::Params stock(typename K::Arguments(
      reinterpret_cast<cutlass::gemm::GemmCoord*>(from.shapes), from.count, 0, {1.f, beta},
      reinterpret_cast<Element**>(from.a), reinterpret_cast<Element**>(from.b),
      reinterpret_cast<Output**>(from.c), reinterpret_cast<Output**>(from.d), from.lda, from.ldb,
      from.ldc, from.ldd));

  const Stack& tokens = gather.of_b ? problem.b : problem.a;
  const KernelParams<K> params{
      stock, {static_cast<const char*>(tokens.data), gather.row_bytes(tokens), gather.top_k}};

  const Stack& out = problem.out;
  const long long row_tiles = problem.trans_a
                                  ? out.count * divide_up(out.rows, kTile.rows)
                                  : out.rows / kTile.rows + problem.groups() + problem.gaps();
  const PersistentKernel kernel{
      reinterpret_cast<const void*>(cutlass_grouped_gemm<K, gathered != Gathered::kNone>), 1,
      K::kThreadCount, sizeof(typename K::SharedStorage)};
  launch_persistent(kernel, &params, row_tiles * divide_up(out.columns, On::Block::kN), problem);
}

using Row = cutlass::layout::RowMajor;
using Column = cutlass::layout::ColumnMajor;

template <class On, class Output, Gathered gathered = Gathered::kNone>
void launch_product(const Problem& problem, const Gather& gather, const Arguments& arguments) {
  if (problem.trans_a) {
    launch<On, Output, Column, Row, gathered>(problem, gather, arguments);
  } else if (problem.b.column_stride == 1) {
    launch<On, Output, Row, Row, gathered>(problem, gather, arguments);
  } else {
    launch<On, Output, Row, Column, gathered>(problem, gather, arguments);
  }
}

template <class Element>
void launch_element(const Problem& problem, const Gather& gather, const Arguments& arguments) {
  using On = Ampere<Element>;
  if (gather.slots.data && gather.of_b) {
    launch<On, Element, Column, Row, Gathered::kB>(problem, gather, arguments);
  } else if (gather.slots.data) {
    launch_product<On, Element, Gathered::kA>(problem, gather, arguments);
  } else if (problem.out.dtype == DType::kFloat32) {
    launch_product<On, float>(problem, gather, arguments);
  } else {
    launch_product<On, Element>(problem, gather, arguments);
  }
}

}  // namespace grouped_gemm::sm80
