// How one warp chooses a token's experts.
#pragma once

#include <type_traits>

#include "args/experts.h"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda {

// The most experts whose ranks a lane keeps in registers. A warp thus holds 512.
inline constexpr int kMostHeldExperts = 16;

__device__ inline float route_logit(const RouteArgs& p, int64_t token, int expert) {
  return load_float(p.logits, token, expert) + route_bias(p, expert);
}

/// Adds to `sums` this lane's elements of `row`, which has one value for each expert. A lane has
/// every 32nd routed expert. All loads are issued before the first value is used.
template <int Count, class T>
__device__ void add_own_columns(float (&sums)[Count], const T* row, const RouteArgs& p, int lane) {
  const T* const own = row + lane;
  T values[Count] = {};
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if (lane + 32 * i < routed_experts(p)) values[i] = own[32 * i];
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) sums[i] += static_cast<float>(values[i]);
}

/// Sorts `ranks` in descending order with a bitonic network. `Count` is a power of two.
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

/// Yields a token's experts, best first. Each lane keeps the `route_rank`s of `Held` experts sorted
/// in registers, and drops its best one when the warp chooses it. If `Held` is `kMostHeldExperts`,
/// there may be further experts, whose logits are read again for each choice.
template <int Held>
class Ranking {
 public:
  __device__ Ranking(const RouteArgs& p, int64_t token, int lane)
      : p_(p), token_(token), lane_(lane) {
    float logits[Held] = {};
    visit_float(p.logits.dtype,
                [&]<class T>(T) { add_own_columns(logits, row_of<T>(p.logits, token), p, lane); });
    if (p.bias.rank > 0) add_own_columns(logits, row_of<float>(p.bias), p, lane);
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
        const uint64_t own = route_rank(route_logit(p_, token_, expert), expert);
        if (own <= limit_) best = max(best, own);
      }
    }
    best = warp_max(best);
    limit_ = best - 1;
    return best;
  }

 private:
  const RouteArgs& p_;
  int64_t token_;
  int lane_;
  uint64_t held_[Held];
  uint64_t limit_ = ~uint64_t{0};
};

/// Calls `visit` with the smallest `Held` that suits the experts of `p`, as a compile-time
/// constant.
template <class Visit>
constexpr auto visit_held(const RouteArgs& p, Visit visit) {
  if (routed_experts(p) <= 32 * 4) return visit(std::integral_constant<int, 4>{});
  if (routed_experts(p) <= 32 * 8) return visit(std::integral_constant<int, 8>{});
  return visit(std::integral_constant<int, kMostHeldExperts>{});
}

/// Calls `take(use, id)` in every lane for each of the token's first `count` expert ids, in the
/// order in which `route` returns them.
template <int Held, class Take>
__device__ void choose_experts(const RouteArgs& p, int64_t token, int lane, int count, Take take) {
  Ranking<Held> ranking(p, token, lane);
#pragma unroll 1
  for (int use = 0; use < count; ++use)
    take(use, use < routed_choices(p) ? ranked_expert(ranking.next()) : routed_experts(p));
}

/// Gives lane i the i-th of a token's `count` ids, and the later lanes -1.
__device__ inline int choose_for_lanes(const RouteArgs& p, int64_t token, int lane, int count) {
  int own = -1;
  visit_held(p, [&](auto held) {
    choose_experts<held.value>(p, token, lane, count, [&](int use, int id) {
      if (lane == use) own = id;
    });
  });
  return own;
}

/// Writes the routing weights of a token's chosen `ids`. The whole warp calls this.
__device__ inline void weigh_experts(const RouteArgs& p, int64_t token, int lane,
                                     const int32_t* ids, float* weights) {
  const int used = routed_choices(p);
  const bool softmax = p.score == RouteScore::kSoftmax;
  const auto log_sigmoid = [](float z) { return (z > 0 ? 0 : z) - log1pf(expf(-fabsf(z))); };
  const auto log_score = [&](int expert) {
    const float logit = route_logit(p, token, expert);
    return softmax && expert < routed_experts(p) ? logit : log_sigmoid(logit);
  };
  // If the scores are normalized, they are computed relative to the best one, so that their sum
  // cannot underflow.
  const bool divides = softmax || p.renormalize;
  float shift = 0, total = 0;
#pragma unroll 1
  for (int first = 0; first < used + p.shared; first += 32) {
    const int use = first + lane;
    const float own = log_score(ids[min(use, used + p.shared - 1)]);
    if (first == 0 && divides) shift = __shfl_sync(kAllLanes, own, 0);
    const float score = expf(use < used ? own - shift : own);
    if (use < used) total += score;
    if (use < used + p.shared) weights[use] = score * route_scale(p, ids[use]);
  }
  if (!divides) return;
  if (!p.renormalize) {
    total = 0;
#pragma unroll 1
    for (int expert = lane; expert < routed_experts(p); expert += 32)
      total += expf(route_logit(p, token, expert) - shift);
  }
  total = warp_sum(total);
#pragma unroll 1
  for (int use = lane; use < used; use += 32) weights[use] = __fdividef(weights[use], total);
}

}  // namespace qmill::cuda
