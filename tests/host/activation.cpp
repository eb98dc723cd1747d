// Runs the kernels' activations on the host.
#include "cutlass_extensions/epilogue/activation.hpp"

#include "grouped_gemm/runtime/program.hpp"

using namespace grouped_gemm;

// `results` is [3, count]: the values, and their derivatives by x and by up.
extern "C" void activate(const char* function, const char* gate, float alpha, float limit,
                         float up_offset, int count, const float* x, const float* up,
                         float* results) {
  const Activation activation{from_name<Function>(kFunctionNames, function),
                              from_name<Gate>(kGateNames, gate), alpha, limit, up_offset};
  for (int i = 0; i < count; ++i) {
    float three[3][1];
    activation.apply({x[i]}, {up[i]}, three[0], three[1], three[2]);
    for (int j = 0; j < 3; ++j) results[j * count + i] = three[j][0];
  }
}
