// The choice of schedule for the Hopper kernel, from shapes alone. Plain C++.
#pragma once

#include "grouped_gemm/problem.hpp"

namespace grouped_gemm::hopper {

struct Plan {
  bool cooperative;
  bool dynamic;
  int band;
  int lead;
  bool pdl;
};

inline Plan choose_plan(const Problem& problem) {
  return {false, true, 12, 8, true};
}

}  // namespace grouped_gemm::hopper
