// Instantiates and launches CUTLASS's grouped kernel.
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/device_kernel.h>
#include <cutlass/gemm/kernel/default_gemm_grouped.h>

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

template <class Element, class Output, class LayoutA, class LayoutB>
struct GroupedKernel {
  template <int M, int N, int K>
  using Shape = cutlass::gemm::GemmShape<M, N, K>;
  static constexpr auto kPlain = cutlass::ComplexTransform::kNone;

  using Stock = typename cutlass::gemm::kernel::DefaultGemmGrouped<
      Element, LayoutA, kPlain, 8, Element, LayoutB, kPlain, 8, Output, cutlass::layout::RowMajor,
      float, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
      Shape<kTile.rows, kTile.columns, kTile.depth>, Shape<64, 64, kTile.depth>, Shape<16, 8, 16>,
      cutlass::epilogue::thread::LinearCombination<Output, 16 / sizeof(Output), float, float>,
      cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle, kTile.stages>::GemmKernel;
  using Type = cutlass::gemm::kernel::GemmGrouped<
      SkipEmptyDepth<typename Stock::Mma>, typename Stock::Epilogue,
      typename Stock::ThreadblockSwizzle, Stock::kGroupScheduleMode>;
  // The visitor's empty storage adds a few bytes.
  static_assert(sizeof(typename Type::SharedStorage) <= kTile.shared_bytes() + 128);
};

template <class Element, class Output, class LayoutA, class LayoutB>
void launch(const Problem& problem, const Arguments& from) {
  using K = typename GroupedKernel<Element, Output, LayoutA, LayoutB>::Type;
  static_assert(sizeof(cutlass::gemm::GemmCoord) == sizeof(from.shapes[0]));
  const float beta = problem.accumulate || problem.bias.data;
  const typename K::Params params(typename K::Arguments(
      reinterpret_cast<cutlass::gemm::GemmCoord*>(from.shapes), from.count, 0, {1.f, beta},
      reinterpret_cast<Element**>(from.a), reinterpret_cast<Element**>(from.b),
      reinterpret_cast<Output**>(from.c), reinterpret_cast<Output**>(from.d), from.lda, from.ldb,
      from.ldc, from.ldd));

  const Stack& out = problem.out;
  const long long row_tiles = problem.trans_a ? out.count * divide_up(out.rows, kTile.rows)
                                              : out.rows / kTile.rows + problem.groups() + 1;
  const PersistentKernel kernel{reinterpret_cast<const void*>(cutlass::Kernel<K>), 1,
                                K::kThreadCount, sizeof(typename K::SharedStorage)};
  launch_persistent(kernel, &params, row_tiles * divide_up(out.columns, kTile.columns), problem);
}

template <class Element, class Output>
void launch_product(const Problem& problem, const Arguments& arguments) {
  using Row = cutlass::layout::RowMajor;
  using Column = cutlass::layout::ColumnMajor;
  if (problem.trans_a) {
    launch<Element, Output, Column, Row>(problem, arguments);
  } else if (problem.b.column_stride == 1) {
    launch<Element, Output, Row, Row>(problem, arguments);
  } else {
    launch<Element, Output, Row, Column>(problem, arguments);
  }
}

template <class Element>
void launch_element(const Problem& problem, const Arguments& arguments) {
  if (problem.out.dtype == DType::kFloat32) {
    launch_product<Element, float>(problem, arguments);
  } else {
    launch_product<Element, Element>(problem, arguments);
  }
}

}  // namespace grouped_gemm::sm80
