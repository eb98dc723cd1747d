// The router after its logits, deterministic and portable to HIP. All tensors are contiguous, and
// grouped_gemm/steps/_router.py says what they hold.
#pragma once

#include <cstddef>

#include "grouped_gemm/runtime/problem.hpp"

namespace grouped_gemm::routing {

enum class Score { kSoftmax, kSigmoid, kSqrtSoftplus };

struct Router {
  const float* logits;  // [tokens, experts]
  int tokens, sequences, experts;
  Score score;
  bool renormalize;
  float scale;
  int top_k, groups, top_groups, group_top_k;  // with at most 64 groups, or 0
  int64_t* ids;
  // Results for `route`, and their gradients for `route_gradient`. There, any may be null.
  float *weights, *scores, *shares, *squares;
};

// What only the forward pass has. Each may be null.
struct Choice {
  const float* bias;
  const int8_t* padding;
  GroupSizes given;  // ids to replay
  int64_t *counts, *tokens;
};

size_t route_scratch_bytes(const Router& router);
void route(const Queue& queue, const Router& router, const Choice& choice, float* scratch);
void route_gradient(const Queue& queue, const Router& router, float* out);

}  // namespace grouped_gemm::routing
