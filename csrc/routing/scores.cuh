// The arithmetic of one token's scores, by a team of threads that share its experts out.
// All teams of a block take the same steps.
#pragma once

#include "routing/portable.cuh"
#include "routing/router.hpp"

namespace grouped_gemm::routing {

inline constexpr int kTokenTeam = 16;
inline constexpr float kFaint = -40;  // below this logit, sigmoid and softplus are exp

__device__ inline int member() { return threadIdx.x % kTokenTeam; }
__device__ inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }
__device__ inline float softplus(float x) { return (x > 0 ? x : 0) + log1pf(expf(-fabsf(x))); }

// Up to a constant for each token. It is finite for any finite logit, though the score underflows.
__device__ inline float log_score(Score score, float x) {
  if (score == Score::kSoftmax) return x;
  if (score == Score::kSigmoid) return -softplus(-x);
  return (x <= kFaint ? x : logf(softplus(x))) / 2;
}

__device__ inline float log_slope(Score score, float x) {
  if (score != Score::kSqrtSoftplus) return score == Score::kSoftmax ? 1 : sigmoid(-x);
  return x <= kFaint ? 0.5f : sigmoid(x) / softplus(x) / 2;
}

// Calls f(i) for this member's share of `count` items.
template <class F>
__device__ void each_own(int count, F f) {
#pragma unroll 4
  for (int i = member(); i < count; i += kTokenTeam) f(i);
}

template <class F>
__device__ float sum_over(int count, F term) {
  float sum = 0;
  each_own(count, [&](int i) { sum += term(i); });
  return team_sum<kTokenTeam, true>(sum);
}

struct Softmax {
  float peak, inverse_total;

  template <class F>
  __device__ static Softmax over(int count, F value) {
    float peak = -INFINITY;
    each_own(count, [&](int i) { peak = fmaxf(peak, value(i)); });
    peak = team_reduce<kTokenTeam, true>(peak, [](float x, float y) { return fmaxf(x, y); });
    return {peak, 1 / sum_over(count, [&](int i) { return expf(value(i) - peak); })};
  }

  __device__ float operator()(float value) const { return expf(value - peak) * inverse_total; }
  __device__ float log_sum() const { return peak - logf(inverse_total); }
};

struct Token {
  const Router& router;
  const float* logits;
  int64_t* ids;
  Softmax of_logits;

  __device__ Token(const Router& router, int64_t token)
      : router(router),
        logits(router.logits + token * router.experts),
        ids(router.ids + token * router.top_k),
        of_logits(Softmax::over(router.experts, [&](int i) { return logits[i]; })) {}

  __device__ float log(int expert) const { return log_score(router.score, logits[expert]); }

  __device__ float score(int expert) const {
    if (router.score == Score::kSoftmax) return of_logits(logits[expert]);
    return router.score == Score::kSigmoid ? sigmoid(logits[expert]) : expf(log(expert));
  }

  // Gives each score's share of their sum, from its logarithm.
  __device__ Softmax shares() const {
    if (router.score == Score::kSoftmax) return of_logits;
    return Softmax::over(router.experts, [&](int i) { return log(i); });
  }

  // The rest needs the ids. moe names one that is out of range.
  __device__ bool keeps(int slot) const { return ids[slot] >= 0 && ids[slot] < router.experts; }
  __device__ bool counts() const {
    return sum_over(router.top_k, [&](int slot) { return keeps(slot); }) > 0;
  }

  // Likewise among the chosen.
  __device__ Softmax chosen() const {
    return Softmax::over(router.top_k,
                         [&](int slot) { return keeps(slot) ? log(ids[slot]) : -INFINITY; });
  }
};

}  // namespace grouped_gemm::routing
