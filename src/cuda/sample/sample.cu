// Draws a token from each row of logits, in one launch. Bound by latency.
//
// A row is cut into at most 1024 groups of tokens. A warp finds the best token of each group, and
// the row's last block to finish does the rest alone. A greedy draw needs only the groups' best
// tokens. For other draws, those show which groups can hold a token that passes the filters, and
// the block searches only these groups: with top-k, k of them. If few tokens remain, they are
// then collected in shared memory. Only a draw with neither top-k nor min-p reads the whole row
// again.
#include "cuda/sample/sample.h"

#include <algorithm>
#include <bit>

#include "base/integer.h"
#include "base/ranked.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/sample/block_select.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda {
namespace {

constexpr int kThreads = BlockSelect::kThreads;
constexpr int kWarps = kThreads / 32;
constexpr int kMaxGroups = kThreads;  // The last block gives each group a thread.
constexpr int kLoadsInFlight = 8;
constexpr int kGroupsInFlight = 4;
/// The most candidates that are collected. Each is compared with all of the others, so this limits
/// the time. A top-k of 40 usually leaves about 50.
constexpr int kFewTokens = 256;
static_assert(kMaxGroups % kGroupsInFlight == 0);

/// Outranks every token, for a row that holds a NaN or plus infinity.
constexpr Ranked kDamaged = ~Ranked{0};

struct SampleParams {
  const float* logits;
  int64_t logits_stride;
  const int32_t* settings;
  int64_t settings_stride;
  const int32_t* draws;
  int32_t* tokens;
  int vocab;
  int group_shift;  // A group is 2^group_shift tokens, at least a warp's worth.
  int groups;
  Ranked* group_bests;  // [rows, kMaxGroups].
  uint32_t* arrivals;   // [rows].
};

struct Candidate {
  float logit;
  int token;
  uint32_t weight;
};

struct Shared {
  BlockSelect block;
  int live_groups[kMaxGroups];
  int live_in_warp[kWarps];
  Candidate few[kFewTokens];
  int found;
};

/// The tokens of a row whose keys are at least a threshold, the floor. A key is a logit's bits in
/// sortable order (`key_of`). The threads of a block divide these tokens among them.
class Candidates {
 public:
  __device__ Candidates(const SampleParams& p, const float* logits, uint32_t group_key,
                        Shared& shared)
      : p_(p), logits_(logits), group_key_(group_key), shared_(shared) {}

  __device__ uint32_t floor() const { return floor_; }

  /// Raises the floor to `key`, and lists in order the groups that reach it.
  __device__ void raise_floor(uint32_t key) {
    floor_ = max(floor_, key);
    if (few_ > 0) return;
    const unsigned lane = threadIdx.x % 32;
    const unsigned warp = threadIdx.x / 32;
    const bool live = group_key_ >= floor_;
    const uint32_t live_lanes = __ballot_sync(kAllLanes, live);
    if (lane == 0) shared_.live_in_warp[warp] = __popc(live_lanes);
    __syncthreads();  // The counts are there, and the old list has been read.
    const int count = shared_.live_in_warp[lane];
    const int slot =
        ptx::redux_add(lane < warp ? count : 0) + __popc(live_lanes & ((1U << lane) - 1));
    if (live) shared_.live_groups[slot] = static_cast<int>(threadIdx.x);
    listed_tokens_ = ptx::redux_add(count) << p_.group_shift;
    __syncthreads();  // The list is there.
  }

  /// If the candidates are few, gives each a thread, so that the groups need not be read again.
  __device__ void collect() {
    int count = 0;
    for_each([&](float, int) { ++count; });
    auto place = static_cast<int>(shared_.block.sum_before(count));
    if (threadIdx.x == kThreads - 1) shared_.found = place + count;
    if (count > 0 && place + count <= kFewTokens)
      for_each([&](float logit, int token) { shared_.few[place++] = {logit, token}; });
    __syncthreads();  // The candidates and their number are there.
    if (shared_.found <= kFewTokens) few_ = shared_.found;
  }

  /// Calls `visit(logit, token)` for each candidate that belongs to this thread.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    const float least = value_of(floor_);
    if (few_ > 0) {
      if (threadIdx.x < few_ && own().logit >= least) visit(own().logit, own().token);
      return;
    }
    for (int first = threadIdx.x; first < listed_tokens_; first += kLoadsInFlight * kThreads) {
      int tokens[kLoadsInFlight];
      float logits[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        tokens[i] = listed_token(first + i * kThreads);
        logits[i] = tokens[i] < p_.vocab ? logits_[tokens[i]] : NAN;
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (logits[i] >= least) visit(logits[i], tokens[i]);
      }
    }
  }

  /// Raises the floor to the highest key from which the candidates' weights add up to `target`.
  template <class WeightOf>
  __device__ void keep_weight(uint32_t best_key, uint32_t target, WeightOf weight_of) {
    if (few_ > 0) return keep_weight_of_few(target, weight_of);
    const auto each_key = [&](auto visit) {
      for_each([&](float logit, int) { visit(key_of(logit)); });
    };
    floor_ = shared_.block.threshold(floor_, best_key, target, each_key, weight_of);
  }

 private:
  __device__ Candidate& own() const { return shared_.few[threadIdx.x]; }

  template <class WeightOf>
  __device__ void keep_weight_of_few(uint32_t target, WeightOf weight_of) {
    for_each([&](float logit, int) { own().weight = weight_of(key_of(logit)); });
    __syncthreads();  // The weights are there.
    uint32_t reached = floor_;
    for_each([&](float logit, int) {
      uint32_t weight = 0;
#pragma unroll 4
      for (int i = 0; i < few_; ++i)
        weight += shared_.few[i].logit >= logit ? shared_.few[i].weight : 0;
      if (weight >= target) reached = max(reached, key_of(logit));
    });
    floor_ = static_cast<uint32_t>(shared_.block.max(reached));
  }

  __device__ int listed_token(int index) const {
    if (index >= listed_tokens_) return p_.vocab;
    const int group = shared_.live_groups[index >> p_.group_shift];
    return (group << p_.group_shift) + (index & ((1 << p_.group_shift) - 1));
  }

  const SampleParams& p_;
  const float* logits_;
  // The key of the best token in this thread's group, or 0 if the thread has no group.
  uint32_t group_key_;
  Shared& shared_;
  uint32_t floor_ = key_of(-INFINITY);
  int listed_tokens_ = 0;
  int few_ = 0;  // The number of collected candidates, or 0 if they are not collected.
};

/// Writes the best token of each group to `group_bests`. A warp takes `Groups` neighbouring groups
/// at a time, so that all their loads are in flight together.
template <int Groups>
__device__ void rank_groups(const SampleParams& p, const float* logits, Ranked* group_bests) {
  constexpr int kRuns = 4;  // The loads that a lane has in flight for each group.
  const int lane = threadIdx.x % 32;
  const int group_tokens = 1 << p.group_shift;
#pragma unroll 1
  for (int first = (threadIdx.x / 32 * gridDim.x + blockIdx.x) * Groups; first < p.groups;
       first += gridDim.x * kWarps * Groups) {
    Ranked bests[Groups] = {};
#pragma unroll 1
    for (int offset = lane; offset < group_tokens; offset += 32 * kRuns) {
      float values[Groups][kRuns];
      const auto for_each_token = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < Groups * kRuns; ++i) {
          const int in_group = offset + 32 * (i % kRuns);
          const unsigned token =
              (static_cast<unsigned>(first + i / kRuns) << p.group_shift) + in_group;
          if (in_group < group_tokens && token < p.vocab)
            visit(values[i / kRuns][i % kRuns], bests[i / kRuns], token);
        }
      };
      for_each_token([&](float& value, Ranked&, int token) { value = logits[token]; });
      for_each_token([&](float logit, Ranked& best, int token) {
        best = max(best, logit < INFINITY ? ranked(logit, token) : kDamaged);
      });
    }
#pragma unroll
    for (int i = 0; i < Groups; ++i) {
      const Ranked best = warp_max(bests[i]);
      if (lane == 0) group_bests[first + i] = best;
    }
  }
}

/// Returns true in the last of a row's blocks to call it, which then sees the others' writes.
__device__ bool arrive_last(uint32_t* arrivals) {
  __syncthreads();  // This block's results are written.
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(arrivals, gridDim.x - 1) == gridDim.x - 1;  // The last wraps it to zero.
    __threadfence();
  }
  return __syncthreads_or(last);
}

__device__ int draw(const SampleParams& p, const float* logits, const Sampling& settings,
                    int32_t draw_number, uint32_t group_key, uint32_t best_key, Shared& shared) {
  const float best = value_of(best_key);
  const auto one_each = [](uint32_t) { return 1U; };
  Candidates candidates(p, logits, group_key, shared);

  if (settings.top_k > 0 && settings.top_k < p.vocab) {
    // The k-th best token is at least as good as the best of the k-th best group.
    const auto own_group = [&](auto visit) { visit(group_key); };
    candidates.raise_floor(
        shared.block.threshold(candidates.floor(), best_key, settings.top_k, own_group, one_each));
    if (settings.top_k <= kFewTokens) candidates.collect();
    candidates.keep_weight(best_key, settings.top_k, one_each);
  }

  if (settings.top_p < 1) {
    candidates.raise_floor(0);
    float total = 0;
    candidates.for_each([&](float logit, int) { total += __expf(logit - best); });
    total = shared.block.sum(total);
    candidates.raise_floor(key_of(best + logf(total * negligible_share(settings.top_p, p.vocab))));
    constexpr float kWhole = 0x1p31F;  // Probabilities as integers.
    const float scale = kWhole / total;
    candidates.keep_weight(
        best_key, max(1U, __float2uint_ru(settings.top_p * kWhole)),
        [&](uint32_t key) { return __float2uint_rn(__expf(value_of(key) - best) * scale); });
  }

  candidates.raise_floor(key_of(best + logf(settings.min_p)));
  const TokenNoise noise(settings.seed, draw_number);
  Ranked winner = 0;
  candidates.for_each([&](float logit, int token) {
    const float gumbel = -__logf(-log1pf(-noise(token)));
    winner = max(winner, ranked(noisy_score(logit - best, settings.temperature, gumbel), token));
  });
  return index_in(shared.block.max(winner));
}

__global__ void __launch_bounds__(kThreads) sample_rows(const __grid_constant__ SampleParams p) {
  __shared__ Shared shared;
  const int row = blockIdx.y;
  const float* logits = p.logits + row * p.logits_stride;
  Ranked* group_bests = p.group_bests + row * kMaxGroups;
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();

  int32_t words[kSamplingWords];
  for (int i = 0; i < kSamplingWords; ++i) words[i] = p.settings[row * p.settings_stride + i];
  Sampling settings;
  memcpy(&settings, words, sizeof(settings));
  const int32_t draw_number = p.draws[row];

  if (gridDim.x * kWarps >= p.groups) {
    rank_groups<1>(p, logits, group_bests);
  } else {
    rank_groups<kGroupsInFlight>(p, logits, group_bests);
  }
  if (!arrive_last(p.arrivals + row)) return;

  const Ranked group_best = threadIdx.x < p.groups ? __ldcg(group_bests + threadIdx.x) : 0;
  const Ranked best = shared.block.max(group_best);
  int token = best == kDamaged || key_in(best) == key_of(-INFINITY) ? kNoToken : index_in(best);
  if (token != kNoToken && settings.temperature > 0) {
    token = draw(p, logits, settings, draw_number, key_in(group_best), key_in(best), shared);
  }
  if (threadIdx.x == 0) p.tokens[row] = token;
}

/// Each row of a launch takes one of the context's counters.
constexpr int64_t kRowsPerLaunch = DeviceContext::kCounters;

}  // namespace

size_t sample_workspace_bytes(const SampleArgs& args) {
  return std::min(args.rows(), kRowsPerLaunch) * kMaxGroups * sizeof(Ranked);
}

void sample(const DeviceContext& ctx, const SampleArgs& args, Workspace workspace) {
  const unsigned group_tokens = std::max(32, ceil_div(args.vocab(), kMaxGroups));
  const int group_shift = std::bit_width(group_tokens - 1);
  const int groups = ceil_div(args.vocab(), 1 << group_shift);
  for (int64_t first = 0; first < args.rows(); first += kRowsPerLaunch) {
    const int64_t rows = std::min(kRowsPerLaunch, args.rows() - first);
    const auto from = [&](const TensorView& view) { return view.slice(0, first, rows).data; };
    // A block fills a multiprocessor, and each further wave of them would cost a trip to L2.
    const int64_t blocks =
        std::clamp<int64_t>(ctx.info().multiprocessors / rows, 1, ceil_div(groups, kWarps));
    launch(ctx, sample_rows, {.grid = dim3(blocks, rows), .block = kThreads},
           {.logits = static_cast<const float*>(from(args.logits)),
            .logits_stride = args.logits.strides[0],
            .settings = static_cast<const int32_t*>(from(args.settings)),
            .settings_stride = args.settings.strides[0],
            .draws = static_cast<const int32_t*>(from(args.draws)),
            .tokens = static_cast<int32_t*>(from(args.tokens)),
            .vocab = args.vocab(),
            .group_shift = group_shift,
            .groups = groups,
            .group_bests = static_cast<Ranked*>(workspace.data),
            .arrivals = ctx.counters()});
  }
}

}  // namespace qmill::cuda
