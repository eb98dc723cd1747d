#include "grouped_gemm/grouped_mm/grouped_mm.hpp"
#include "grouped_gemm/runtime/arguments.hpp"

namespace grouped_gemm {
namespace {

// torch's op reads the ends between the two launches, so they are a tensor of the plan's.
template <void (*function)(const Problem&)>
void with_ends(const Step& step) {
  Problem problem = problem_of(step);
  problem.scratch = step.tensor("ends").data;
  function(problem);
}

}  // namespace

Launchers grouped_mm_launchers() {
  return {{"grouped_mm.find_ends", {with_ends<grouped_mm::find_ends>, "a b sizes ends [#trans_a]"}},
          {"grouped_mm.zero_gaps",
           {with_ends<grouped_mm::zero_gaps>, "a b sizes ends out [#trans_a]"}}};
}

}  // namespace grouped_gemm
