#include "engine/placement.h"

#include <algorithm>
#include <iterator>

namespace qmill::engine {
namespace {

int count_layers(const models::DecoderConfig& config) {
  return static_cast<int>(config.layers.size());
}

/// The layers up to the last that has experts.
int count_expert_layers(const models::DecoderConfig& config) {
  const auto last = std::find_if(config.layers.rbegin(), config.layers.rend(),
                                 [](const models::LayerConfig& layer) { return layer.experts; });
  return static_cast<int>(std::distance(last, config.layers.rend()));
}

}  // namespace

std::optional<models::Placement> asked_placement(const ModelOptions& options,
                                                 const models::DecoderConfig& config) {
  if (!options.gpu_layers && !options.cpu_expert_layers) return {};
  const int layers = count_layers(config);
  return models::Placement{
      .host_layers = std::clamp(layers + 1 - options.gpu_layers.value_or(layers + 1), 0, layers),
      .host_expert_layers =
          std::min(options.cpu_expert_layers.value_or(0), count_expert_layers(config))};
}

models::Placement least_placement(const models::DecoderConfig& config, bool streams,
                                  const std::function<bool(const models::Placement&)>& fits) {
  const int expert_layers = count_expert_layers(config);
  const auto after = [&](int moves) {
    return models::Placement{std::max(moves - expert_layers, 0), std::min(moves, expert_layers),
                             streams};
  };
  int too_few = 0, enough = expert_layers + count_layers(config);
  while (enough - too_few > 1) {
    const int moves = (too_few + enough) / 2;
    (fits(after(moves)) ? enough : too_few) = moves;
  }
  return after(enough);
}

}  // namespace qmill::engine
