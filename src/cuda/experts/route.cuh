// How one warp chooses a token's experts.
#pragma once

#include <type_traits>

#include "args/experts.h"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda {

inline constexpr int kMostHeldExperts = 16;  // By each lane: enough for 512.

/// Adds to `sums` a lane's share of a row with a value for each expert: every 32nd routed expert,
/// and then the shared one. No value is used until all the loads are in flight.
template <int Count, class T>
__device__ void add_own_columns(float (&sums)[Count], const T* row, const RouteArgs& p, int lane) {
  const int experts = routed_experts(p);
  const T* const own = row + lane;
  T values[Count] = {};
#pragma unroll
  for (int i = 0; i < Count - 1; ++i) {
    if (lane + 32 * i < experts) values[i] = own[32 * i];
  }
  if (p.shared) values[Count - 1] = row[experts];
#pragma unroll
  for (int i = 0; i < Count; ++i) sums[i] += static_cast<float>(values[i]);
}

/// Puts the largest first, with a bitonic network. `Count` is a power of two.
template <int Count>
__device__ void sort_ranks(uint64_t (&ranks)[Count]) {
#pragma unroll
  for (int run = 2; run <= Count; run *= 2) {
#pragma unroll
    for (int distance = run / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        if ((i & distance) != 0) continue;
        const uint64_t first = ranks[i], second = ranks[i | distance];
        const bool swaps = (first < second) == ((i & run) == 0);
        ranks[i] = swaps ? second : first;
        ranks[i | distance] = swaps ? first : second;
      }
    }
  }
}

/// A token's experts, best first. A lane keeps the ranks of `Held` experts sorted in registers, and
/// drops its first when that is chosen. With `kMostHeldExperts` there may be more experts, which it
/// reads again for each choice.
template <int Held>
class Ranking {
 public:
  __device__ Ranking(const RouteArgs& p, int64_t token, int lane)
      : p_(p), token_(token), lane_(lane) {
    float logits[Held + 1] = {};
    visit_float(p.logits.dtype,
                [&]<class T>(T) { add_own_columns(logits, row_of<T>(p.logits, token), p, lane); });
    if (p.bias.rank > 0) add_own_columns(logits, row_of<float>(p.bias), p, lane);
    shared_logit_ = logits[Held];
#pragma unroll
    for (int i = 0; i < Held; ++i) {
      const int expert = lane + 32 * i;
      held_[i] = route_rank(logits[i], expert) & (expert < routed_experts(p) ? ~uint64_t{0} : 0);
    }
    sort_ranks(held_);
  }

  /// The `route_rank` of the best expert that has not been chosen yet.
  __device__ uint64_t next() {
    const bool chosen = held_[0] > limit_;
#pragma unroll
    for (int i = 0; i < Held; ++i) held_[i] = !chosen ? held_[i] : i + 1 < Held ? held_[i + 1] : 0;
    uint64_t best = held_[0];
    if constexpr (Held == kMostHeldExperts) {
      for (int expert = lane_ + 32 * Held; expert < routed_experts(p_); expert += 32) {
        const uint64_t own = route_rank(logit(expert), expert);
        if (own <= limit_) best = max(best, own);
      }
    }
    best = warp_max(best);
    limit_ = best - 1;
    return best;
  }

  __device__ float logit(int expert) const {
    return load_float(p_.logits, token_, expert) + route_bias(p_, expert);
  }
  __device__ float shared_logit() const { return shared_logit_; }

 private:
  const RouteArgs& p_;
  int64_t token_;
  int lane_;
  float shared_logit_;
  uint64_t held_[Held];
  uint64_t limit_ = ~uint64_t{0};
};

/// Calls `visit` with a constant: the least `Held` that serves `p`.
template <class Visit>
constexpr auto visit_held(const RouteArgs& p, Visit visit) {
  if (routed_experts(p) <= 32 * 4) return visit(std::integral_constant<int, 4>{});
  if (routed_experts(p) <= 32 * 8) return visit(std::integral_constant<int, 8>{});
  return visit(std::integral_constant<int, kMostHeldExperts>{});
}

/// What `route` would give as `ids[token, use]`.
template <int Held>
__device__ int chosen_expert(const RouteArgs& p, int64_t token, int use, int lane) {
  if (use == routed_choices(p)) return routed_experts(p);
  Ranking<Held> ranking(p, token, lane);
  uint64_t rank = 0;
#pragma unroll 1
  for (int u = 0; u <= use; ++u) rank = ranking.next();
  return ranked_expert(rank);
}

/// Gives the token's rows of `route`'s results.
template <int Held>
__device__ void route_token(const RouteArgs& p, int64_t token, int lane, int32_t* ids,
                            float* weights) {
  const int experts = routed_experts(p);
  const int used = routed_choices(p);
  Ranking<Held> ranking(p, token, lane);
  uint64_t taken = ranking.next();

  // Scores are taken relative to the best one wherever a sum divides them, so none vanishes.
  const bool softmax = p.score == RouteScore::kSoftmax;
  const auto log_score = [&](float z) {
    return softmax ? z : (z > 0 ? 0 : z) - log1pf(expf(-fabsf(z)));
  };
  const float shift = softmax || p.renormalize ? log_score(ranked_logit(taken)) : 0;
  const auto score = [&](float z) { return expf(log_score(z) - shift); };

  // Lane u % 32 writes choice u. All but its last weight wait in memory for the total.
  float total = 0;
  float last = 0;
  for (int first = 0; first < used; first += 32) {
    uint64_t own = 0;
    for (int u = first; u < min(first + 32, used); ++u) {
      if (u > 0) taken = ranking.next();
      if (u == first + lane) own = taken;
    }
    if (own == 0) continue;
    if (first > 0) weights[first + lane - 32] = last;
    ids[first + lane] = ranked_expert(own);
    last = score(ranked_logit(own));
    total += last;
    last *= route_scale(p, ranked_expert(own));
  }
  if (!p.renormalize) {
    total = 0;
    for (int expert = lane; softmax && expert < experts; expert += 32)
      total += score(ranking.logit(expert));
  }
  total = softmax || p.renormalize ? warp_sum(total) : 1;
  for (int u = lane; u < used; u += 32) weights[u] = (u + 32 < used ? weights[u] : last) / total;
  if (p.shared && lane == 0) {
    weights[used] = route_scale(p, experts) / (1 + expf(-ranking.shared_logit()));
    ids[used] = experts;
  }
}

}  // namespace qmill::cuda
