#include "args/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/require.h"

namespace qmill {
namespace {

double positive(const char* name, double value) {
  require(std::isfinite(value) && value > 0, "RoPE: ", name, " is ", value,
          ", and must be positive");
  return value;
}

// Each takes and returns a frequency in turns per position.

double scaled(double turns, std::monostate) { return turns; }

double scaled(double turns, const LinearRopeScaling& scaling) {
  return turns / positive("the scaling factor", scaling.factor);
}

double scaled(double turns, const Llama3RopeScaling& scaling) {
  const double context =
      positive("the original context", static_cast<double>(scaling.original_context));
  const double band = positive("high_freq_factor - low_freq_factor",
                               scaling.high_freq_factor - scaling.low_freq_factor);
  const double kept = std::clamp((context * turns - scaling.low_freq_factor) / band, 0.0, 1.0);
  return turns * (kept + (1 - kept) / positive("the scaling factor", scaling.factor));
}

}  // namespace

std::vector<RopeFrequency> rope_frequencies(const RopeConfig& config) {
  require(config.width >= 0 && config.width % 2 == 0, "RoPE: the width is ", config.width,
          ", and must be even and not negative");
  const double base = positive("the base", config.base);
  const size_t pairs = config.width / 2;
  require(config.pair_factors.empty() || config.pair_factors.size() == pairs, "RoPE: there are ",
          config.pair_factors.size(), " factors for ", pairs, " pairs");

  std::vector<RopeFrequency> frequencies(pairs);
  for (size_t pair = 0; pair < pairs; ++pair) {
    double turns = std::pow(base, -static_cast<double>(pair) / pairs) / (2 * std::numbers::pi);
    turns = std::visit([&](const auto& scaling) { return scaled(turns, scaling); }, config.scaling);
    if (!config.pair_factors.empty()) turns /= positive("a factor", config.pair_factors[pair]);
    require(std::isfinite(turns), "RoPE: the frequency of pair ", pair, " overflows");
    const auto fraction = static_cast<uint64_t>(std::ldexp(turns - std::floor(turns), 64));
    frequencies[pair] = {static_cast<uint32_t>(fraction), static_cast<uint32_t>(fraction >> 32)};
  }
  return frequencies;
}

}  // namespace qmill
