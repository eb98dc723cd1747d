// The named activations and their derivatives: the twin of grouped_gemm/functional/_activation.py.
// Plain C++, so the host can test it.
#pragma once

#include <cmath>

#include "cutlass_extensions/host_device.hpp"

namespace grouped_gemm {

// In the order of FUNCTIONS and GATES in grouped_gemm/dispatch/fused.py.
enum class Function { kRelu, kRelu2, kGelu, kGeluTanh, kSilu };
enum class Gate { kNone, kGateFirst, kUpFirst, kInterleaved };

struct Activation {
  Function function;
  Gate gate;
  float alpha, limit, up_offset;

  GG_HOST_DEVICE bool paired() const { return gate == Gate::kGateFirst || gate == Gate::kUpFirst; }

  // Calls f with this activation. Nearly every model has plain SwiGLU, so that gets a copy of f in
  // which it is a constant, and which ignores the order of the halves.
  template <class F>
  GG_HOST_DEVICE void specialise(F f) const {
    if (function == Function::kSilu && paired() && alpha == 1 && limit == INFINITY &&
        up_offset == 0) {
      f(Activation{Function::kSilu, Gate::kGateFirst, 1, INFINITY, -0.f});
    } else {
      f(*this);
    }
  }

  // y = the activation of (x, up), with its derivatives dx and dup. Without a gate, up is ignored.
  // Comparisons stand in for min and max, which would swallow a NaN.
  template <int N>
  GG_HOST_DEVICE void apply(const float (&x)[N], const float (&up)[N], float (&y)[N],
                            float (&dx)[N], float (&dup)[N]) const {
    const bool clamps = limit < INFINITY;
    float clamped[N];
    each<N>([&](int i) { clamped[i] = x[i] > limit ? limit : x[i]; });
    evaluate(clamped, y, dx);
    each<N>([&](int i) { dup[i] = y[i]; });
    if (gate == Gate::kNone) return;
    float factor[N];
    each<N>([&](int i) { factor[i] = up[i]; });
    if (clamps) {
      each<N>([&](int i) {
        if (x[i] > limit) dx[i] = 0;
        if (fabsf(up[i]) > limit) factor[i] = copysignf(limit, up[i]), dup[i] = 0;
      });
    }
    each<N>([&](int i) {
      y[i] *= factor[i] + up_offset;
      dx[i] *= factor[i] + up_offset;
    });
  }

 private:
  template <int N, class F>
  GG_HOST_DEVICE static void each(F f) {
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
    for (int i = 0; i < N; ++i) f(i);
  }

  GG_HOST_DEVICE static float sigmoid(float x) {
#ifdef __CUDA_ARCH__
    // __expf and __fdividef spend as many instructions again on denormals.
    constexpr float kLog2E = 1.44269504f;
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(-kLog2E * x));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + result));
    return result;
#else
    return 1 / (1 + expf(-x));
#endif
  }

  template <int N>
  GG_HOST_DEVICE void evaluate(const float (&x)[N], float (&y)[N], float (&slope)[N]) const {
    if (function == Function::kSilu) {
      each<N>([&](int i) {
        const float s = sigmoid(alpha * x[i]);
        y[i] = x[i] * s;
        slope[i] = s + alpha * y[i] * (1 - s);
      });
    } else if (function == Function::kGelu) {
      constexpr float kRootHalf = 0.70710678f, kPeakDensity = 0.39894228f;
      each<N>([&](int i) {
        const float cdf = 0.5f + 0.5f * erff(kRootHalf * x[i]);
        y[i] = x[i] * cdf;
        slope[i] = cdf + kPeakDensity * x[i] * expf(-0.5f * x[i] * x[i]);
      });
    } else if (function == Function::kGeluTanh) {
      // (1 + tanh(u)) / 2 = sigmoid(2 u), with u = sqrt(2 / pi) (x + 0.044715 x^3).
      constexpr float kLinear = 1.59576912f, kCubic = 0.044715f * kLinear;
      each<N>([&](int i) {
        const float square = x[i] * x[i], s = sigmoid(x[i] * (kLinear + kCubic * square));
        y[i] = x[i] * s;
        slope[i] = s + y[i] * (1 - s) * (kLinear + 3 * kCubic * square);
      });
    } else {
      const bool squared = function == Function::kRelu2;
      each<N>([&](int i) {
        const float positive = x[i] < 0 ? 0 : x[i];
        y[i] = squared ? positive * positive : positive;
        slope[i] = squared ? 2 * positive : !(x[i] <= 0);
      });
    }
  }
};

}  // namespace grouped_gemm
