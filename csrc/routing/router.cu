// A team of threads to each token, and a block to a few tokens of one sequence. Logits are read
// again from the cache wherever they are needed, so no number of experts is too large.
#include <climits>

#include "routing/scores.cuh"

namespace grouped_gemm::routing {
namespace {

constexpr int kBlockTokens = kThreads / kTokenTeam;

GG_HOST_DEVICE int length(const Router& router) { return router.tokens / router.sequences; }
GG_HOST_DEVICE int blocks_each(const Router& router) {
  return divide_up(length(router), kBlockTokens);
}
// A block's part of the losses' sums: the shares, the counts, the squares and the tokens.
GG_HOST_DEVICE int part_size(const Router& router) { return 2 * router.experts + 2; }

// A candidate's place in the order of choice: by merit, then by logit, and then the lower index.
// Without Merits there are only logits. The default comes before all.
template <bool Merits>
struct Rank {
  float merit = INFINITY, logit = INFINITY;
  int index = -1;

  __device__ static Rank of(float merit, float logit, int index) {
    return {fminf(merit, INFINITY), fminf(logit, INFINITY), index};  // which puts NaN on top
  }

  __device__ bool before(const Rank& other) const {
    const bool by_logit = (logit > other.logit) | ((logit == other.logit) & (index < other.index));
    return Merits ? (merit > other.merit) | ((merit == other.merit) & by_logit) : by_logit;
  }

  // The first after this one, of the candidates that `offer` names.
  template <class F>
  __device__ Rank next(F offer) const {
    Rank best{-INFINITY, -INFINITY, INT_MAX};
    offer([&](const Rank& rank) {
      if (before(rank) & rank.before(best)) best = rank;
    });
    return best;
  }

  __device__ Rank best_of_team() const {
    Rank best = *this;
#pragma unroll
    for (int distance = 1; distance < kTokenTeam; distance *= 2) {
      auto theirs = [&](auto x) { return team_exchange<kTokenTeam, true>(x, distance); };
      const Rank other{Merits ? theirs(best.merit) : 0, theirs(best.logit), theirs(best.index)};
      if (other.before(best)) best = other;
    }
    return best;
  }
};

// A bit for each of the token's groups.
template <class F>
__device__ uint64_t choose_groups(const Router& router, F merit) {
  using R = Rank<false>;
  const int size = router.experts / router.groups;
  R own[64 / kTokenTeam];
#pragma unroll
  for (int i = 0; i < 64 / kTokenTeam; ++i) {
    const int group = i * kTokenTeam + member();
    if (group >= router.groups) continue;
    float sum = 0;
    R last;
    for (int j = 0; j < min(router.group_top_k, size); ++j) {
      last = last.next([&](auto offer) {
        for (int e = group * size; e < (group + 1) * size; ++e) offer(R::of(0, merit(e), e));
      });
      sum += last.logit;
    }
    own[i] = R::of(0, sum, group);
  }
  uint64_t chosen = 0;
  R last;
  for (int j = 0; j < router.top_groups; ++j) {
    last = last.next([&](auto offer) {
                 for (const R& rank : own) offer(rank);
               })
               .best_of_team();
    chosen |= uint64_t{1} << last.index;
  }
  return chosen;
}

// Calls f(slot, expert) in all members.
template <class F>
__device__ void choose(const Token& token, const float* scores, const float* bias, F f) {
  const Router& router = token.router;
  auto rounds = [&](auto rank_of) {
    decltype(rank_of(0)) last;
    for (int slot = 0; slot < router.top_k; ++slot) {
      last = last.next([&](auto offer) {
                   each_own(router.experts, [&](int e) { offer(rank_of(e)); });
                 })
                 .best_of_team();
      f(slot, last.index);
    }
  };
  if (!bias && !router.groups)
    return rounds([&](int e) { return Rank<false>::of(0, token.logits[e], e); });
  auto merit = [&](int e) { return scores[e] + (bias ? bias[e] : 0); };
  const uint64_t groups = router.groups ? choose_groups(router, merit) : 1;
  // Exact for the 65,536 experts that there can be, and faster than an integer's division.
  const float groups_per_expert = static_cast<float>(router.groups) / router.experts;
  rounds([&](int e) {
    const bool open = groups >> static_cast<int>((e + 0.5f) * groups_per_expert) & 1;
    return Rank<true>::of(open ? merit(e) : -INFINITY, token.logits[e], e);
  });
}

__global__ void __launch_bounds__(kThreads)
    route_tokens(const Router router, const Choice choice, float* parts) {
  __shared__ Softmax shares[kBlockTokens];
  __shared__ float squares[kBlockTokens];
  __shared__ bool counted[kBlockTokens];
  const int experts = router.experts, top_k = router.top_k, team = threadIdx.x / kTokenTeam;
  const int sequence = blockIdx.x / blocks_each(router);
  const int before = (blockIdx.x - sequence * blocks_each(router)) * kBlockTokens;
  const int tokens = min(length(router) - before, kBlockTokens);
  const int64_t first = int64_t{sequence} * length(router) + before;
  const bool spare = team >= tokens;  // it repeats the last token
  const int64_t index = first + min(team, tokens - 1);
  float* part = parts + int64_t{blockIdx.x} * part_size(router);

  const Token token(router, index);
  float* scores = router.scores + index * experts;
  each_own(experts, [&](int e) { scores[e] = token.score(e); });
  for (int e = threadIdx.x; parts && e < experts; e += kThreads) part[experts + e] = 0;
  __syncthreads();

  // A member writes the ids of its own slots, and reads no others.
  const bool pads = choice.padding && choice.padding[index];
  if (choice.given.data) {
    each_own(top_k,
             [&](int slot) { token.ids[slot] = pads ? -1 : choice.given[index * top_k + slot]; });
  } else {
    choose(token, scores, choice.bias, [&](int slot, int expert) {
      if (slot % kTokenTeam == member()) token.ids[slot] = pads ? -1 : expert;
    });
  }
  const Softmax chosen = token.chosen();
  each_own(top_k, [&](int slot) {
    float weight = 0;
    if (token.keeps(slot)) {
      const int expert = token.ids[slot];
      weight = router.renormalize ? chosen(token.log(expert)) : scores[expert];
      if (parts && !spare) atomicAdd(&part[experts + expert], 1.0f);  // which is exact
    }
    router.weights[index * top_k + slot] = weight * router.scale;
  });
  if (!parts) return;

  const bool counts = token.counts();
  const Softmax own = token.shares();
  if (member() == 0) {
    const float log_sum = token.of_logits.log_sum();
    shares[team] = own, squares[team] = log_sum * log_sum, counted[team] = counts;
  }
  __syncthreads();
  auto over_tokens = [&](auto term) {
    float sum = 0;
#pragma unroll 4
    for (int i = 0; i < tokens; ++i) sum += counted[i] ? term(i) : 0;
    return sum;
  };
  for (int e = threadIdx.x; e < experts; e += kThreads) {
    part[e] = over_tokens([&](int i) {
      return shares[i](log_score(router.score, router.logits[(first + i) * experts + e]));
    });
  }
  if (threadIdx.x == kThreads - 1) {
    part[2 * experts] = over_tokens([&](int i) { return squares[i]; });
    part[2 * experts + 1] = over_tokens([](int) { return 1.0f; });
  }
}

// A block to a few of one sequence's sums.
constexpr int kColumns = 4;

__global__ void __launch_bounds__(kThreads)
    add_tallies(const Router router, const Choice choice, const float* parts) {
  __shared__ double sums[kThreads];
  const int experts = router.experts, size = part_size(router), blocks = divide_up(size, kColumns);
  const int64_t sequence = blockIdx.x / blocks;
  const int column = blockIdx.x % blocks * kColumns + threadIdx.x % kColumns;
  const int count = column < size ? blocks_each(router) : 0;
  double sum = 0;
#pragma unroll 8
  for (int i = threadIdx.x / kColumns; i < count; i += kThreads / kColumns) {
    sum += parts[(sequence * count + i) * size + column];
  }
  for (int half = kThreads / 2; half >= kColumns; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) sum += sums[threadIdx.x + half];
  }
  if (threadIdx.x >= kColumns) return;
  if (column < experts) {
    router.shares[sequence * experts + column] = sum;
  } else if (column < 2 * experts) {
    choice.counts[sequence * experts + column - experts] = sum;
  } else if (column == 2 * experts) {
    router.squares[sequence] = sum;
  } else if (column < size) {
    choice.tokens[sequence] = sum;
  }
}

// Every term but the z-loss's is a gradient of the scores' logarithms, times their slope.
__global__ void __launch_bounds__(kThreads) differentiate_tokens(const Router router, float* out) {
  const int experts = router.experts, top_k = router.top_k;
  const int64_t team = first_item() / kTokenTeam, index = lesser<int64_t>(team, router.tokens - 1);
  const Token token(router, index);
  const int64_t sequence = static_cast<int>(index) / length(router);
  const bool counts = token.counts();
  const float* of_scores = router.scores ? router.scores + index * experts : nullptr;
  const float* of_shares = router.shares ? router.shares + sequence * experts : nullptr;
  const float* of_weights = router.weights + index * top_k;
  const int slots = router.weights ? top_k : 0;

  // Each softmax takes the weighted mean of its gradients off them.
  const Softmax shares = of_shares ? token.shares() : Softmax{}, chosen = token.chosen();
  auto share = [&](int e) { return shares(token.log(e)); };
  auto weight = [&](int slot) {
    return router.renormalize ? chosen(token.log(token.ids[slot])) : token.score(token.ids[slot]);
  };
  const float among_slots = sum_over(
      slots, [&](int slot) { return token.keeps(slot) ? weight(slot) * of_weights[slot] : 0; });
  const float among_shares =
      sum_over(of_shares ? experts : 0, [&](int e) { return share(e) * of_shares[e]; });
  float among_scores = 0;
  if (router.score == Score::kSoftmax) {
    among_scores =
        sum_over(of_scores ? experts : 0, [&](int e) { return token.score(e) * of_scores[e]; });
    if (!router.renormalize) among_scores += router.scale * among_slots;
  }
  const float of_z =
      router.squares && counts ? 2 * token.of_logits.log_sum() * router.squares[sequence] : 0;

  const bool spare = team > index, is_softmax = router.score == Score::kSoftmax;
  float* row = out + index * experts;
  each_own(spare ? 0 : experts, [&](int e) {
    const float x = token.logits[e], softmax = token.of_logits(x);
    float of_log =
        (is_softmax ? softmax : token.score(e)) * ((of_scores ? of_scores[e] : 0) - among_scores);
    if (of_shares && counts)
      of_log += (is_softmax ? softmax : share(e)) * (of_shares[e] - among_shares);
    row[e] = of_log * log_slope(router.score, x) + of_z * softmax;
  });
  __syncthreads();
  // A replay may name an expert twice. Its first slot then adds the terms of all, in their order.
  each_own(spare ? 0 : slots, [&](int slot) {
    if (!token.keeps(slot)) return;
    const int e = token.ids[slot];
    float sum = 0;
    for (int other = 0; other < slots; ++other) {
      if (token.ids[other] != e) continue;
      if (other < slot) return;
      sum += of_weights[other] - (router.renormalize ? among_slots : 0);
    }
    row[e] += router.scale * weight(slot) * sum * log_slope(router.score, token.logits[e]);
  });
}

template <class Kernel, class... Arguments>
void launch_blocks(Kernel kernel, int64_t blocks, const Queue& queue,
                   const Arguments&... arguments) {
  if (blocks >> 31)
    throw std::invalid_argument("the router has too many sequences for its experts");
  if (blocks == 0) return;
  kernel<<<blocks, kThreads, 0, static_cast<GPU(Stream_t)>(queue.stream)>>>(arguments...);
  check(GPU_CALL(GetLastError)(), "a router kernel's launch");
}

}  // namespace

size_t route_scratch_bytes(const Router& router) {
  if (router.sequences == 0) return 0;
  return sizeof(float) * router.sequences * blocks_each(router) * part_size(router);
}

void route(const Queue& queue, const Router& router, const Choice& choice, float* scratch) {
  const int64_t sequences = router.sequences;
  if (sequences == 0) return;
  float* parts = router.shares ? scratch : nullptr;
  launch_blocks(route_tokens, sequences * blocks_each(router), queue, router, choice, parts);
  if (!router.shares) return;
  launch_blocks(add_tallies, sequences * divide_up(part_size(router), kColumns), queue, router,
                choice, parts);
}

void route_gradient(const Queue& queue, const Router& router, float* out) {
  launch_blocks(differentiate_tokens, divide_up(router.tokens, kBlockTokens), queue, router, out);
}

}  // namespace grouped_gemm::routing
