#include "grouped_gemm/cutlass/product.hpp"
#include "grouped_gemm/runtime/arguments.hpp"

grouped_gemm::Launchers grouped_gemm::cutlass_launchers() {
  auto product = [](const Step& step) { sm80::gmm(problem_of(step), gather_of(step)); };
  auto bytes = [](const Step& step) {
    const Problem problem = problem_of(step);
    return sm80::ProblemList(problem.groups(), problem.out.columns, problem.trans_a).bytes();
  };
  return {{"cutlass.product", {product, bytes}}};
}
