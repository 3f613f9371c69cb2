#include "engine/placement.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <numeric>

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

/// The first layer whose cache another borrows, or else the number of layers. The layers from there
/// on share a stage.
int first_lender(const models::DecoderConfig& config) {
  int first = count_layers(config);
  std::map<int, int> lenders;  // For each window, the last layer with a cache of its own.
  for (int i = 0; i < count_layers(config); ++i) {
    const models::LayerConfig& layer = config.layers[i];
    if (layer.projections != RowHeads::kQ) lenders[layer.window] = i;
    if (layer.projections == RowHeads::kQ) first = std::min(first, lenders.at(layer.window));
  }
  return first;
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

std::vector<int> starts_by_shares(const models::DecoderConfig& config, int host_layers,
                                  std::span<const float> shares) {
  const int layers = count_layers(config), lender = first_lender(config);
  const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
  std::vector<int> starts;
  double before = 0;
  for (const float share : shares.first(shares.size() - 1)) {
    before += share;
    const auto taken = static_cast<int>(std::lround(before / total * (layers - host_layers + 1)));
    const int start = host_layers + std::max(taken - 1, 0);
    starts.push_back(start - lender <= layers - start ? std::min(start, lender) : layers);
  }
  return starts;
}

std::vector<int> balanced_starts(const models::DecoderConfig& config,
                                 std::span<const size_t> layer_bytes,
                                 std::span<const size_t> spare_bytes) {
  const int layers = count_layers(config), lender = first_lender(config);
  std::vector<double> before(layers + 1);
  std::inclusive_scan(layer_bytes.begin(), layer_bytes.end(), before.begin() + 1);
  // Each stage in turn takes the most layers that fill no more than `fullness` of it.
  const auto ends_at = [&](double fullness) {
    std::vector<int> ends;
    int end = 0;
    for (const size_t spare : spare_bytes) {
      const double limit = before[end] + fullness * static_cast<double>(spare);
      end = static_cast<int>(std::ranges::upper_bound(before, limit) - before.begin()) - 1;
      if (end < layers) end = std::min(end, lender);
      ends.push_back(end);
    }
    return ends;
  };
  double too_little = 0, enough = before.back();
  for (int step = 0; step < 64; ++step) {
    const double middle = (too_little + enough) / 2;
    (ends_at(middle).back() == layers ? enough : too_little) = middle;
  }
  std::vector<int> starts = ends_at(enough);
  starts.pop_back();
  return starts;
}

}  // namespace qmill::engine
