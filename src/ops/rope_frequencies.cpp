#include "qmill/rope.h"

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

double context_of(const auto& scaling) {
  return positive("the original context", static_cast<double>(scaling.original_context));
}
double factor_of(const auto& scaling) { return positive("the scaling factor", scaling.factor); }

/// A pair's frequency before scaling.
struct Pair {
  double index;
  double width;
  double base;

  /// From one position to the next.
  double turns() const { return std::pow(base, -2 * index / width) / (2 * std::numbers::pi); }
};

// Each returns what a scaling multiplies the frequency by.

double ratio(const Pair& /*pair*/, std::monostate /*none*/) { return 1; }
double ratio(const Pair& /*pair*/, const LongRopeScaling& /*scaling*/) { return 1; }
double ratio(const Pair& /*pair*/, const LinearRopeScaling& scaling) {
  return 1 / factor_of(scaling);
}

double ratio(const Pair& pair, const Llama3RopeScaling& scaling) {
  const double band = positive("high_freq_factor - low_freq_factor",
                               scaling.high_freq_factor - scaling.low_freq_factor);
  const double kept =
      std::clamp((context_of(scaling) * pair.turns() - scaling.low_freq_factor) / band, 0.0, 1.0);
  return kept + (1 - kept) / factor_of(scaling);
}

double ratio(const Pair& pair, const DynamicRopeScaling& scaling) {
  const double excess =
      std::max(static_cast<double>(scaling.length) / context_of(scaling) - 1, 0.0);
  const double growth = 1 + factor_of(scaling) * excess;
  return pair.index == 0 ? 1 : std::pow(growth, -2 * pair.index / (pair.width - 2));
}

double ratio(const Pair& pair, const YarnRopeScaling& scaling) {
  const auto pair_that_turns = [&](double times) {
    return pair.width * std::log(context_of(scaling) / (2 * std::numbers::pi * times)) /
           (2 * std::log(pair.base));
  };
  double first = pair_that_turns(positive("beta_fast", scaling.beta_fast));
  double last = pair_that_turns(positive("beta_slow", scaling.beta_slow));
  first = std::max(scaling.truncate ? std::floor(first) : first, 0.0);
  last = std::min(scaling.truncate ? std::ceil(last) : last, pair.width - 1);
  const double divided =
      std::clamp((pair.index - first) / (last == first ? 0.001 : last - first), 0.0, 1.0);
  return 1 - divided + divided / factor_of(scaling);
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
    const Pair plain{static_cast<double>(pair), static_cast<double>(config.width), base};
    double turns =
        plain.turns() *
        std::visit([&](const auto& scaling) { return ratio(plain, scaling); }, config.scaling);
    if (!config.pair_factors.empty()) turns /= positive("a factor", config.pair_factors[pair]);
    require(std::isfinite(turns), "RoPE: the frequency of pair ", pair, " overflows");
    const auto fraction = static_cast<uint64_t>(std::ldexp(turns - std::floor(turns), 64));
    frequencies[pair] = {static_cast<uint32_t>(fraction), static_cast<uint32_t>(fraction >> 32)};
  }
  return frequencies;
}

float rope_amplitude(const RopeConfig& config) {
  double amplitude = 1;
  if (config.amplitude) {
    amplitude = *config.amplitude;
  } else if (const auto* yarn = std::get_if<YarnRopeScaling>(&config.scaling)) {
    const auto gain = [&](double weight) {
      return 1 + 0.1 * weight * std::log(std::max(factor_of(*yarn), 1.0));
    };
    const bool weighted = yarn->mscale != 0 && yarn->mscale_all_dim != 0;
    amplitude = weighted ? gain(yarn->mscale) / gain(yarn->mscale_all_dim) : gain(1);
  } else if (const auto* longer = std::get_if<LongRopeScaling>(&config.scaling)) {
    amplitude =
        std::sqrt(1 + std::log(std::max(factor_of(*longer), 1.0)) / std::log(context_of(*longer)));
  }
  return static_cast<float>(positive("the amplitude", amplitude));
}

}  // namespace qmill
