// Routing, which latency bounds, and the activation and the weighted sum, which memory bounds.
#include "cuda/experts/experts.h"

#include "base/rows.h"
#include "cuda/ptx/sync.cuh"
#include "cuda/small_launch.cuh"
#include "cuda/tile/activation.cuh"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / 32;
constexpr int kMostHeld = 16;  // Enough for 512 experts.

template <int Width>
struct alignas(4 * Width) Floats {
  float values[Width];
};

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

/// A warp takes a token. Each choice is the best expert that ranks below the one before. A lane
/// keeps the ranks of `Held` experts sorted in registers, and drops its first when that is chosen.
/// With `kMostHeld` there may be more experts, which it reads again for each choice.
template <int Held>
__global__ void __launch_bounds__(kThreads) route_tokens(const __grid_constant__ RouteArgs p) {
  const int lane = threadIdx.x % 32;
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  const int experts = routed_experts(p);
  const int used = routed_choices(p);
  const auto logit = [&](int expert) {
    return load_float(p.logits, token, expert) + route_bias(p, expert);
  };
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  if (token >= p.logits.shape[0]) return;

  float logits[Held + 1] = {};
  visit_float(p.logits.dtype,
              [&]<class T>(T) { add_own_columns(logits, row_of<T>(p.logits, token), p, lane); });
  if (p.bias.rank > 0) add_own_columns(logits, row_of<float>(p.bias), p, lane);
  uint64_t held[Held];
#pragma unroll
  for (int i = 0; i < Held; ++i) {
    const int expert = lane + 32 * i;
    held[i] = route_rank(logits[i], expert) & (expert < experts ? ~uint64_t{0} : 0);
  }
  sort_ranks(held);
  const auto best_up_to = [&](uint64_t limit) {
    const bool chosen = held[0] > limit;
#pragma unroll
    for (int i = 0; i < Held; ++i) held[i] = !chosen ? held[i] : i + 1 < Held ? held[i + 1] : 0;
    uint64_t best = held[0];
    if constexpr (Held == kMostHeld) {
      for (int expert = lane + 32 * Held; expert < experts; expert += 32) {
        const uint64_t own = route_rank(logit(expert), expert);
        if (own <= limit) best = max(best, own);
      }
    }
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
    last *= route_scale(p, ranked_expert(own));
  }
  if (!p.renormalize) {
    total = 0;
    for (int expert = lane; softmax && expert < experts; expert += 32)
      total += score(logit(expert));
  }
  total = softmax || p.renormalize ? warp_sum(total) : 1;
  for (int u = lane; u < used; u += 32) weights[u] = (u + 32 < used ? weights[u] : last) / total;
  if (p.shared && lane == 0) {
    weights[used] = route_scale(p, experts) / (1 + expf(-logits[Held]));
    row_of<int32_t>(p.ids, token)[used] = experts;
  }
}

/// A thread takes one output, or `Width` of them as a vector.
template <int Width>
__global__ void __launch_bounds__(kThreads) gate_outputs(const __grid_constant__ ExpertGateArgs p) {
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * Width;
  const int64_t slot = first / p.cols;
  const int64_t col = first % p.cols;
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  if (slot >= p.slots()) return;

  const auto products = *reinterpret_cast<const Floats<2 * Width>*>(p.products + 2 * first);
  const int32_t id = p.id_of(slot);
  Floats<Width> results;
#pragma unroll
  for (int i = 0; i < Width; ++i) {
    const auto [gate, up] =
        p.operands(id, col + i, products.values[2 * i], products.values[2 * i + 1]);
    results.values[i] = Gate(p.activation)(gate, up);
  }
  *reinterpret_cast<Floats<Width>*>(p.out + first) = results;
}

/// Threads take the outputs likewise.
template <int Width, bool Biased>
__global__ void __launch_bounds__(kThreads) sum_outputs(const __grid_constant__ ExpertSumArgs p) {
  constexpr int kInFlight = Biased ? 4 : 8;  // Experts whose terms are read at once.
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
#pragma unroll kInFlight
  for (int64_t u = 0; u < used; ++u) {
    const float weight = p.weight(token, u);
    auto terms =
        *reinterpret_cast<const Floats<Width>*>(p.outputs + (token * used + u) * cols + col);
    for (int i = 0; Biased && i < Width; ++i)
      terms.values[i] += expert_bias(p.bias, p.id_of(token, u), col + i);
    for (int i = 0; i < Width; ++i) sums[i] += weight * terms.values[i];
  }
  visit_float(p.y.dtype, [&]<class T>(T) {
    for (int i = 0; i < Width; ++i) row_of<T>(p.y, token)[col + i] = T(old[i] + sums[i]);
  });
}

}  // namespace

void route(const DeviceContext& ctx, const RouteArgs& args) {
  const int64_t held = ceil_div(routed_experts(args), 32);
  const auto kernel = held <= 4   ? route_tokens<4>
                      : held <= 8 ? route_tokens<8>
                                  : route_tokens<kMostHeld>;
  launch(ctx, kernel, between_products(ctx, ceil_div(args.logits.shape[0], kWarps), kThreads),
         args);
}

void gate_experts(const DeviceContext& ctx, const ExpertGateArgs& args) {
  const int width = args.cols % 2 == 0 ? 2 : 1;
  launch(ctx, width == 2 ? gate_outputs<2> : gate_outputs<1>,
         between_products(ctx, ceil_div(args.slots() * args.cols, kThreads * width), kThreads),
         args);
}

void sum_experts(const DeviceContext& ctx, const ExpertSumArgs& args) {
  const int width = args.y.shape[1] % 4 == 0 ? 4 : 1;
  const auto plain = width == 4 ? sum_outputs<4, false> : sum_outputs<1, false>;
  const auto biased = width == 4 ? sum_outputs<4, true> : sum_outputs<1, true>;
  launch(ctx, args.bias.present() ? biased : plain,
         between_products(ctx, ceil_div(args.y.elements(), kThreads * width), kThreads), args);
}

}  // namespace qmill::cuda
