#include "cpu/sample.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <span>

namespace qmill::cpu {
namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();

/// The k-th largest logit.
float top_k_floor(std::span<const float> logits, int k, float* scratch) {
  if (k <= 0 || k >= std::ssize(logits)) return kLowest;
  return *(
      std::partial_sort_copy(logits.begin(), logits.end(), scratch, scratch + k, std::greater<>()) -
      1);
}

/// The logit at which the likeliest of those from `floor` up reach `top_p` of their probability.
float top_p_floor(std::span<const float> logits, float best, float floor, float top_p,
                  float* scratch) {
  if (top_p >= 1) return floor;
  double total = 0;
  for (const float logit : logits) {
    if (logit >= floor) total += std::exp(logit - best);
  }
  const double least = total * negligible_share(top_p, static_cast<int>(logits.size()));
  floor = std::max(floor, best + static_cast<float>(std::log(least)));
  const std::span candidates(scratch, std::copy_if(logits.begin(), logits.end(), scratch,
                                                   [&](float logit) { return logit >= floor; }));
  std::ranges::sort(candidates, std::greater<>());
  double reached = 0;
  for (const float logit : candidates) {
    reached += std::exp(logit - best);
    if (reached >= top_p * total) return logit;
  }
  return floor;
}

int32_t sample_row(std::span<const float> logits, const Sampling& settings, int32_t draw,
                   float* scratch) {
  if (!std::ranges::all_of(logits, [](float logit) { return logit < INFINITY; })) {
    return kNoToken;
  }
  auto chosen = static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
  if (logits[chosen] == kLowest) return kNoToken;
  if (settings.temperature == 0) return chosen;

  const float best = logits[chosen];
  float floor = top_k_floor(logits, settings.top_k, scratch);
  floor = top_p_floor(logits, best, floor, settings.top_p, scratch);
  floor = std::max(floor, best + std::log(settings.min_p));

  const TokenNoise noise(settings.seed, draw);
  float top_score = kLowest;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] < floor) continue;
    const float gumbel = -std::log(-std::log1p(-noise(token)));
    const float score = noisy_score(logits[token] - best, settings.temperature, gumbel);
    if (score > top_score) {
      top_score = score;
      chosen = token;
    }
  }
  return chosen;
}

}  // namespace

size_t sample_workspace_bytes(const ThreadPool& pool, const SampleArgs& args) {
  return sizeof(float) * args.vocab() * pool.size();
}

void sample(ThreadPool& pool, const SampleArgs& args, Workspace workspace) {
  pool.run(args.rows(), [&](int64_t row, int thread) {
    Sampling settings;
    std::memcpy(static_cast<void*>(&settings), args.settings.slice(0, row, 1).data,
                sizeof(settings));
    const std::span logits(static_cast<const float*>(args.logits.slice(0, row, 1).data),
                           args.vocab());
    const int32_t draw = static_cast<const int32_t*>(args.draws.data)[row];
    float* scratch = static_cast<float*>(workspace.data) + logits.size() * thread;
    static_cast<int32_t*>(args.tokens.data)[row] = sample_row(logits, settings, draw, scratch);
  });
}

}  // namespace qmill::cpu
