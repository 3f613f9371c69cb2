#include "engine/drafters/draft_length.h"

#include <algorithm>

#include "models/load/config.h"

namespace qmill::engine {
namespace {

/// With these, tries that all fail take about `kPriorHits * (1 - kFading)` of a request's time.
constexpr double kFading = 31.0 / 32;
constexpr double kPriorHits = 0.48;
constexpr double kPriorMisses = 0.12;

/// The costs below are rough, so drafts must promise this share of the time to be worth the risk.
constexpr double kLeastGain = 0.05;

// Fitted to the times of Llama 3 8B, Llama 3.2 1B and Qwen3 30B-A3B on an H100, for 1 to 16
// sequences. A token's experts are seldom those of another, so it adds more of a step.
constexpr double kGpuTokenCost = 0.03;
constexpr double kGpuExpertTokenCost = 0.15;
constexpr double kGpuPromptTokenCost = 0.012;
constexpr double kGpuLayerBytes = 50e6;  ///< What it could read in the gaps of a layer's kernels.

// The first is from SmolLM2-360M in Q4_0 on one core with AVX2, and the second an estimate.
constexpr double kCpuTokenCost = 0.35;
constexpr double kCpuExpertTokenCost = 0.8;

// Estimates: a round's small kernels, and running the recurrences again on the accepted tokens.
constexpr double kRoundCost = 0.03;
constexpr double kCommitCost = 0.05;

/// The time of a step with one token, as the bytes that could be read in it. A recurrence counts as
/// attention.
double step_bytes(Device device, const Workload& model) {
  const models::DecoderConfig& config = model.config;
  const models::AttentionConfig& attention = config.attention;
  const models::ExpertConfig& experts = config.experts;
  double rows = config.vocab;
  for (const models::LayerConfig& layer : config.layers) {
    rows += static_cast<double>(attention.query_rows() + 2 * attention.kv_width() +
                                attention.query_width());
    rows += 3 * (layer.experts ? 1.0 * experts.used * experts.width + experts.shared_width
                               : config.feed_forward);
  }
  return rows * config.hidden * model.bytes_per_parameter +
         (device.is_cuda() ? kGpuLayerBytes * static_cast<double>(config.layers.size()) : 0);
}

/// Each number of places needs its graphs, so long rounds come in steps of four.
bool is_offered(int drafts, int most) { return drafts < 4 || drafts % 4 == 3 || drafts == most; }

}  // namespace

void Acceptance::note(Verdict verdict) {
  hits_ *= kFading;
  misses_ *= kFading;
  if (verdict == Verdict::kAccepted) {
    ++hits_;
    misses_in_a_row_ = 0;
  } else if (verdict == Verdict::kRejected) {
    ++misses_;
    // Hits come in runs, as when a passage is copied. Rounds without any show that a run is over.
    if (++misses_in_a_row_ > 2) hits_ /= 2;
  }
}

double Acceptance::rate() const {
  return (hits_ + kPriorHits) / (hits_ + kPriorHits + misses_ + kPriorMisses);
}

int DraftPolicy::drafts(std::span<const Candidate> rows, int most) const {
  if (fixed) return most;
  const auto count = static_cast<double>(rows.size());
  const auto step_cost = [&](int places) { return 1 + token_cost * (count * places - 1); };
  double unseen = 0, future = 0;
  for (const Candidate& row : rows) {
    unseen += row.unseen;
    future += row.future;
  }
  int best = 0;
  double best_time = (1 - kLeastGain) * step_cost(1) / count;  // For each token.
  for (int drafts = 1; drafts <= most; ++drafts) {
    if (!is_offered(drafts, most)) continue;
    double tokens = 0;
    for (const Candidate& row : rows) {
      double chance = 1;
      for (int place = 0; place < std::min(drafts + 1, row.room); ++place, chance *= row.acceptance)
        tokens += chance;
    }
    const double cost = step_cost(drafts + 1) + (round_cost + drafts * draft_cost) * step_cost(1);
    const double time = cost / tokens + catch_up_cost * unseen / future;
    if (time >= best_time) continue;
    best = drafts;
    best_time = time;
  }
  return best;
}

DraftPolicy policy_for(Device device, const Workload& target, const Workload* drafter) {
  const auto any_layer = [&](bool models::LayerConfig::*has) {
    return std::ranges::any_of(target.config.layers, has);
  };
  const bool experts = any_layer(&models::LayerConfig::experts);
  DraftPolicy policy{
      .token_cost = device.is_cuda() ? (experts ? kGpuExpertTokenCost : kGpuTokenCost)
                                     : (experts ? kCpuExpertTokenCost : kCpuTokenCost),
      .round_cost = kRoundCost + (any_layer(&models::LayerConfig::recurrent) ? kCommitCost : 0)};
  if (drafter == nullptr) return policy;
  policy.draft_cost = step_bytes(device, *drafter) / step_bytes(device, target);
  if (drafter->catches_up) {
    policy.catch_up_cost =
        policy.draft_cost * (device.is_cuda() ? kGpuPromptTokenCost : kCpuTokenCost);
  }
  return policy;
}

}  // namespace qmill::engine
