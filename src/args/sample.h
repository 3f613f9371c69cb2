#pragma once

#include <cstdint>

#include "qmill/model.h"
#include "qmill/tensor.h"

namespace qmill {

/// What `sample` gives for a row that holds a NaN or plus infinity, or minus infinity alone.
inline constexpr int32_t kNoToken = -1;

inline constexpr int kSamplingWords = sizeof(Sampling) / sizeof(int32_t);
static_assert(sizeof(Sampling) == 24, "No padding: rows of settings are compared as words.");

/// Draws a token from each row of logits, as `Sampling` describes. A filter keeps every token that
/// ties with its last, and at temperature 0 the lowest id wins a tie.
///
/// Each filter is a floor under the logits. The draw adds Gumbel noise to those that remain and
/// takes the largest, which needs no sort and no sum, and so no order among threads.
struct SampleArgs {
  TensorView logits{};    ///< f32 [rows, vocab], with any row stride.
  TensorView settings{};  ///< i32 [rows, kSamplingWords]: a `Sampling` that `check_sampling` takes.
  TensorView draws{};   ///< i32 [rows]: each draw's number, which with the seed selects the noise.
  TensorView tokens{};  ///< i32 [rows], the result.

  int64_t rows() const { return logits.shape[0]; }
  int vocab() const { return static_cast<int>(logits.shape[1]); }
};

/// A uniform number in (0, 1) for each token, a function of (seed, draw, token) alone.
class TokenNoise {
 public:
  constexpr TokenNoise(uint64_t seed, int32_t draw) : key_(mix(mix(seed, 0), draw)) {}

  /// Winning tokens have the smallest numbers, where floats are densest.
  constexpr float operator()(int32_t token) const {
    const float uniform = (static_cast<float>(mix(key_, token) >> 24) + 0.5F) * 0x1p-40F;
    return uniform < 1 ? uniform : 1 - 0x1p-24F;
  }

 private:
  /// Output `index` of the SplitMix64 generator (Steele, Lea and Flood) that starts at `state`.
  static constexpr uint64_t mix(uint64_t state, uint64_t index) {
    uint64_t z = state + (index + 1) * 0x9E3779B97F4A7C15;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
    return z ^ (z >> 31);
  }

  uint64_t key_;
};

/// Ranks tokens as `logit / temperature + gumbel` does, and overflows at no temperature.
constexpr float noisy_score(float logit, float temperature, float gumbel) {
  return temperature < 1 ? logit + temperature * gumbel : logit / temperature + gumbel;
}

/// Tokens with less than this share of the probability have less than half of `1 - top_p`
/// together, so top-p keeps none of them.
constexpr float negligible_share(float top_p, int vocab) {
  return (1 - top_p) / (2 * static_cast<float>(vocab));
}

}  // namespace qmill
