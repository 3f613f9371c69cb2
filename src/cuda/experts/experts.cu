// Routing, which latency bounds, and the weighted sum, which reading its terms bounds.
#include "cuda/experts/experts.h"

#include "base/rows.h"
#include "cuda/ptx/sync.cuh"
#include "cuda/small_launch.cuh"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / 32;

struct RouteParams : RouteArgs {
  bool shared;
};

/// A warp takes a token. Each choice is the best expert that ranks below the one before.
__global__ void __launch_bounds__(kThreads) route_tokens(const __grid_constant__ RouteParams p) {
  constexpr int kHeld = 4;  // Ranks that a lane keeps in registers: enough for 128 experts.
  const int lane = threadIdx.x % 32;
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  const auto experts = static_cast<int>(p.logits.shape[1]);
  const auto used = static_cast<int>(p.ids.shape[1]);
  const auto logit = [&](int expert) { return load_float(p.logits, token, expert); };
  const auto rank = [&](int expert) {
    return expert < experts ? route_rank(logit(expert), expert) : 0;
  };
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  if (token >= p.logits.shape[0]) return;
  if (p.shared && lane == 0) {
    row_of<float>(p.weights, token)[used] = 1 / (1 + expf(-logit(experts)));
    row_of<int32_t>(p.ids, token)[used] = experts;
  }

  uint64_t held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held[i] = rank(lane + 32 * i);
  const auto best_up_to = [&](uint64_t limit) {
    uint64_t best = 0;
    const auto consider = [&](uint64_t own) { best = own <= limit ? max(best, own) : best; };
#pragma unroll
    for (const uint64_t own : held) consider(own);
    for (int expert = lane + 32 * kHeld; expert < experts; expert += 32) consider(rank(expert));
    return warp_max(best);
  };
  uint64_t taken = best_up_to(~uint64_t{0});

  // Scores are taken relative to the best one wherever a sum divides them, so none vanishes.
  const bool softmax = p.score == RouteScore::kSoftmax;
  const auto log_score = [&](float z) {
    return softmax ? z : (z > 0 ? 0 : z) - log1pf(expf(-fabsf(z)));
  };
  const float shift = softmax || p.renormalize ? log_score(ranked_logit(taken)) : 0;
  const auto score = [&](float z) { return expf(log_score(z) - shift); };

  // Lane u % 32 writes choice u. All but its last weight wait in memory for the total.
  float* weights = row_of<float>(p.weights, token);
  float total = 0;
  float last = 0;
  for (int first = 0; first < used; first += 32) {
    uint64_t own = 0;
    for (int u = first; u < min(first + 32, used); ++u) {
      if (u > 0) taken = best_up_to(taken - 1);
      if (u == first + lane) own = taken;
    }
    if (own == 0) continue;
    if (first > 0) weights[first + lane - 32] = last;
    row_of<int32_t>(p.ids, token)[first + lane] = ranked_expert(own);
    last = score(ranked_logit(own));
    total += last;
  }
  if (!p.renormalize) {
    total = 0;
    for (int expert = lane; softmax && expert < experts; expert += 32)
      total += score(logit(expert));
  }
  total = softmax || p.renormalize ? warp_sum(total) : 1;
  for (int u = lane; u < used; u += 32) weights[u] = (u + 32 < used ? weights[u] : last) / total;
}

/// A thread takes one output, or `Width` of them as a vector.
template <int Width>
__global__ void __launch_bounds__(kThreads) sum_outputs(const __grid_constant__ ExpertSumArgs p) {
  struct alignas(4 * Width) Floats {
    float values[Width];
  };
  const int64_t used = p.weights.shape[1];
  const int64_t cols = p.y.shape[1];
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * Width;
  const int64_t token = first / cols;
  const int64_t col = first % cols;
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  if (token >= p.y.shape[0]) return;

  float old[Width] = {};
  for (int i = 0; p.accumulate && i < Width; ++i) old[i] = load_float(p.y, token, col + i);
  float sums[Width] = {};
#pragma unroll 8
  for (int64_t u = 0; u < used; ++u) {
    const float weight = p.weight(token, u);
    const auto terms =
        *reinterpret_cast<const Floats*>(p.outputs + (token * used + u) * cols + col);
    for (int i = 0; i < Width; ++i) sums[i] += weight * terms.values[i];
  }
  visit_float(p.y.dtype, [&]<class T>(T) {
    for (int i = 0; i < Width; ++i) row_of<T>(p.y, token)[col + i] = T(old[i] + sums[i]);
  });
}

}  // namespace

void route(const DeviceContext& ctx, const RouteArgs& args, bool shared) {
  launch(ctx, route_tokens, between_products(ctx, ceil_div(args.logits.shape[0], kWarps), kThreads),
         RouteParams{args, shared});
}

void sum_experts(const DeviceContext& ctx, const ExpertSumArgs& args) {
  const int width = args.y.shape[1] % 4 == 0 ? 4 : 1;
  launch(ctx, width == 4 ? sum_outputs<4> : sum_outputs<1>,
         between_products(ctx, ceil_div(args.y.elements(), kThreads * width), kThreads), args);
}

}  // namespace qmill::cuda
