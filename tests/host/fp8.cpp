// Runs the arithmetic of FP8's scales on the host.
#include "cutlass_extensions/fp8/recipe.hpp"

using namespace grouped_gemm::fp8;

extern "C" int fp8_depth_at(int place) { return depth_at(place); }

// `results` is [count, 2]: each peak's scale, and its inverse.
extern "C" void fp8_line_scales(const uint32_t* peaks, int count, LineScale* results) {
  for (int i = 0; i < count; ++i) results[i] = LineScale::of(peaks[i]);
}
