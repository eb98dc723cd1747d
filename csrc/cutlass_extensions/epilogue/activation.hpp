// The named activations and their derivatives: the twin of grouped_gemm/steps/_activation.py.
// Plain C++, so the host can test it.
#pragma once

#include <cmath>

#include "cutlass_extensions/host_device.hpp"

namespace grouped_gemm {

enum class Function { kRelu, kRelu2, kGelu, kGeluTanh, kSilu };
enum class Gate { kNone, kGateFirst, kUpFirst, kInterleaved };
// Python passes them by these names.
inline constexpr const char* kFunctionNames[] = {"relu", "relu2", "gelu", "gelu_tanh", "silu"};
inline constexpr const char* kGateNames[] = {"none", "gate_first", "up_first", "interleaved"};

struct Activation {
  Function function;
  Gate gate;
  float alpha, limit, up_offset;

  GG_HOST_DEVICE bool paired() const { return gate == Gate::kGateFirst || gate == Gate::kUpFirst; }

  // Calls f with this activation. Nearly every model has plain SwiGLU, so that gets a copy of f in
  // which it is a constant, and which ignores the order of the halves. Dense MLPs' GELU gets
  // another.
  template <class F>
  GG_HOST_DEVICE void specialise(F f) const {
    if (function == Function::kSilu && paired() && alpha == 1 && limit == INFINITY &&
        up_offset == 0) {
      f(Activation{Function::kSilu, Gate::kGateFirst, 1, INFINITY, -0.f});
    } else if (function == Function::kGeluTanh && gate == Gate::kNone) {
      f(Activation{Function::kGeluTanh, Gate::kNone, 1, INFINITY, 0});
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

  // __expf and __fdividef spend as many instructions again on denormals.
  GG_HOST_DEVICE static float exp(float x) {
#ifdef __CUDA_ARCH__
    constexpr float kLog2E = 1.44269504f;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(kLog2E * x));
    return x;
#else
    return expf(x);
#endif
  }

  GG_HOST_DEVICE static float reciprocal(float x) {
#ifdef __CUDA_ARCH__
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return 1 / x;
#endif
  }

  GG_HOST_DEVICE static float sigmoid(float x) { return reciprocal(1 + exp(-x)); }

  template <int N>
  GG_HOST_DEVICE void evaluate(const float (&x)[N], float (&y)[N], float (&slope)[N]) const {
    static_assert(sizeof(kFunctionNames) / sizeof(char*) == 5, "a new one needs its branch here");
    if (function == Function::kSilu) {
      each<N>([&](int i) {
        const float s = sigmoid(alpha * x[i]);
        y[i] = x[i] * s;
        slope[i] = s + alpha * y[i] * (1 - s);
      });
    } else if (function == Function::kGelu) {
      // The normal tail by Abramowitz and Stegun's 26.2.17: within 1e-7, at half of erff's cost.
      constexpr float kPeak = 0.39894228f;
      each<N>([&](int i) {
        const float t = reciprocal(1 + 0.2316419f * fabsf(x[i]));
        const float density = kPeak * exp(-0.5f * x[i] * x[i]);
        const float high = 1.781477937f + t * (-1.821255978f + t * 1.330274429f);
        const float tail = density * t * (0.319381530f + t * (-0.356563782f + t * high));
        const float cdf = x[i] < 0 ? tail : 1 - tail;
        y[i] = x[i] * cdf;
        slope[i] = cdf + x[i] * density;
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
