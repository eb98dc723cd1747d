#include "cutlass_extensions/kernel/config.hpp"
#include "cutlass_extensions/scheduler/tiling.hpp"
#include "grouped_gemm/hopper/add_splits.hpp"
#include "grouped_gemm/hopper/column_sums.hpp"
#include "grouped_gemm/hopper/hopper.hpp"
#include "grouped_gemm/runtime/arguments.hpp"
#include "routing/routing.hpp"

namespace grouped_gemm::hopper {
namespace {

bool always(const Step&) { return true; }

// A product of few tiles needs no counter, and its caller then saves an allocation.
template <Product kind>
bool has_many_tiles_as(const Step& step) {
  const Problem problem = problem_of(step);
  const int rows = step.has("slots") ? step.tensor("slots").columns : problem.a.rows;
  const Tiling<KernelConfig<uint16_t, uint16_t, kind>> tiling{
      problem.extents(rows, problem.out.columns, problem.a.columns)};
  return !tiling.has_few_tiles(step.sms);
}

bool has_many_tiles(const Step& step) {
  return step.number("trans_a") ? has_many_tiles_as<Product::kWeightGradient>(step)
                                : has_many_tiles_as<Product::kWeightsNK>(step);
}

Stack partial_sums(const Step& step, int64_t parts, int64_t columns) {
  return {step.scratch.data, DType::kFloat32, 1, parts, columns, 0, columns, 1};
}

Stack parts_by_row(const Step& step) {
  const int width = step.has("b") ? step.tensor("b").columns : step.number("features");
  return partial_sums(step, divide_up(width, 2 * kSlab), step.tensor("pre").rows);
}

Stack parts_by_column(const Step& step) {
  const Stack pre = step.tensor("pre");
  return partial_sums(step, divide_up(pre.rows, kWidestTile) * kWarpgroupWarps, pre.columns);
}

template <Stack (*parts)(const Step&)>
size_t bytes_of(const Step& step) {
  const Stack sums = parts(step);
  return sums.rows * sums.columns * sizeof(float);
}

void product(const Step& step) {
  const Problem problem = problem_of(step);
  with_type<Products>(problem.a.dtype, [&](auto on) { on.gmm(problem, gather_of(step)); });
}

template <template <DType> class Kernels, auto operands_of>
void activate(const Step& step) {
  const Problem problem = problem_of(step);
  with_type<Kernels>(problem.out.dtype, [&](auto on) {
    on.activate(problem, operands_of(step), activation_of(step), step.tensor("pre"),
                step.tensor("row_weights"));
  });
}

Fp8Operands fp8_of(const Step& step) {
  return {weights_of(step), step.tensor("row_scales"), gather_of(step)};
}

template <template <DType> class Kernels, auto operands_of>
void differentiate(const Step& step) {
  Problem problem = problem_of(step);
  problem.out = parts_by_row(step);
  with_type<Kernels>(step.tensor("pre").dtype, [&](auto on) {
    on.differentiate(problem, operands_of(step), activation_of(step), step.tensor("pre"),
                     step.tensor("row_weights"), step.tensor("out"), step.tensor("scaled"));
  });
  if (!step.has("grad_weights")) return;
  routing::sum_parts(step, problem.out, step.tensor("addend"), step.tensor("rows"),
                     step.tensor("grad_weights"));
}

void differentiate_dense(const Step& step) {
  Problem problem = problem_of(step);
  problem.out = parts_by_column(step);
  with_type<Products>(problem.a.dtype, [&](auto on) {
    on.differentiate_dense(problem, activation_of(step), step.tensor("pre"), step.tensor("out"));
  });
  if (step.has("grad_bias")) column_sums(step, problem.out, step.tensor("grad_bias"));
}

void quantized(const Step& step) {
  const Problem problem = problem_of(step);
  with_type<Quantized>(problem.a.dtype, [&](auto on) {
    on.gmm(problem, gather_of(step), quantized_of(step), std::max<int>(step.number("splits"), 1));
  });
}

void sum_splits(const Step& step) {
  add_splits(step, step.tensor("a"), step.number("splits"), step.tensor("bias"),
             step.tensor("out"));
}

// Without a bias or an adapter, an fp32 result is the same from either type's kernel.
void fp8_product(const Step& step) {
  const Problem problem = problem_of(step);
  const DType dtype = step.tensor(step.has("bias")     ? "bias"
                                  : step.has("factor") ? "factor"
                                                       : "out")
                          .dtype;
  with_type<Fp8>(dtype == DType::kFloat32 ? DType::kFloat16 : dtype,
                 [&](auto on) { on.gmm(problem, fp8_of(step)); });
}

void cast_rows(const Step& step) {
  const Stack a = step.tensor("a");
  with_type<Fp8>(a.dtype, [&](auto on) {
    on.cast_rows(step, a, step.tensor("rows"), step.tensor("values"), step.tensor("scales"),
                 step.number("gathers"), step.number("keeps_order"), used_of(step),
                 step.number("is_early"));
  });
}

void cast_weight(const Step& step) {
  const Stack b = step.tensor("b");
  with_type<Fp8>(b.dtype, [&](auto on) {
    on.cast_weight(step, b, step.tensor("values"), step.tensor("scales"));
  });
}

void sum_columns(const Step& step) { column_sums(step, step.tensor("a"), step.tensor("out")); }

}  // namespace
}  // namespace grouped_gemm::hopper

grouped_gemm::Launchers grouped_gemm::hopper_launchers() {
  using namespace hopper;
  using namespace takes;
  const std::string any = " [projected factor] [#head_start] ";
  const std::string plain = "a b out [sizes]" + kGather + kLayout + any;
  const std::string fp8 = "a row_scales out [sizes] [zeros]" + kWeights + kLayout + any;
  const std::string activates = kActivation + "[bias] [pre] [row_weights]";
  return {
      {"hopper.product",
       {product, kProduct + kGather + kLayout + any + "[#of_b]", {}, has_many_tiles}},
      {"hopper.activate", {activate<Products, gather_of>, plain + activates, {}, always}},
      {"hopper.differentiate",
       {differentiate<Products, gather_of>, plain + kDerivative, bytes_of<parts_by_row>, always}},
      {"hopper.differentiate_dense",
       {differentiate_dense, "a b out pre [grad_bias]" + kActivation, bytes_of<parts_by_column>,
        always}},
      {"hopper.quantized", {quantized, kQuantized + any + "[#splits]", {}, always}},
      {"hopper.add_splits", {sum_splits, "a #splits [bias] out"}},
      {"hopper.fp8_product", {fp8_product, fp8 + "[bias]", {}, always}},
      {"hopper.fp8_activate", {activate<Fp8, fp8_of>, fp8 + kGather + activates, {}, always}},
      {"hopper.fp8_differentiate",
       {differentiate<Fp8, fp8_of>, fp8 + kGather + kDerivative, bytes_of<parts_by_row>, always}},
      {"fp8.cast_rows",
       {cast_rows, "a [rows] [used] values scales [#gathers] [#keeps_order] [#is_early]"}},
      {"fp8.cast_weight", {cast_weight, "b values scales"}},
      {"hopper.column_sums", {sum_columns, "a out"}}};
}
