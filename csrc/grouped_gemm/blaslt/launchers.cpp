#include "grouped_gemm/blaslt/blaslt.hpp"
#include "grouped_gemm/runtime/arguments.hpp"

namespace grouped_gemm::blaslt {
namespace {

size_t workspace_bytes(const Step&) { return kWorkspaceBytes; }

int epilogue_of(const Step& step) {
  static const std::map<std::string, int> known = epilogues();
  return known.at(std::string(step.text("epilogue")));
}

void loop(const Step& step) {
  gmm(problem_of(step), {epilogue_of(step), 1, 1, step.tensor("scale_a"), step.tensor("scale_b"),
                         step.tensor("scale_out")});
}

void dense(const Step& step) {
  const Problem p = problem_of(step);
  matmul(step, {p.a, p.b, {}, p.out, p.bias, step.tensor("aux"), {epilogue_of(step), 1, 0}, p.tf32},
         step.scratch);
}

}  // namespace
}  // namespace grouped_gemm::blaslt

grouped_gemm::Launchers grouped_gemm::blaslt_launchers() {
  using namespace blaslt;
  return {{"blaslt.product",
           {loop, takes::kProduct + "$epilogue [#tf32] [scale_a] [scale_b] [scale_out]",
            workspace_bytes}},
          {"blaslt.matmul", {dense, "a b out $epilogue [bias] [aux]", workspace_bytes}}};
}
