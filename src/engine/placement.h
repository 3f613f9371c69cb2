// Chooses which of a model's matrices go to the host, and where its stages start.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "models/load/config.h"
#include "models/load/placement.h"
#include "qmill/model.h"

namespace qmill::engine {

/// Nothing if the options leave that to the engine.
std::optional<models::Placement> asked_placement(const ModelOptions& options,
                                                 const models::DecoderConfig& config);

/// The placement that `fits` with the least on the host, or else the one with the most. A token
/// reads only a few of a layer's experts, so the experts of all layers go before anything else.
models::Placement least_placement(const models::DecoderConfig& config, bool streams,
                                  const std::function<bool(const models::Placement&)>& fits);

// These two return the first layer of each stage after the first. A stage may get no layer, and
// none starts between a layer that lends its cache and one that borrows it.

/// Divides the layers after the `host_layers`, which go to the first stage, in these proportions.
/// The head counts as one more layer of that stage.
std::vector<int> starts_by_shares(const models::DecoderConfig& config, int host_layers,
                                  std::span<const float> shares);

/// Makes the fullest stage as empty as possible, as a fraction of its `spare_bytes`.
std::vector<int> balanced_starts(const models::DecoderConfig& config,
                                 std::span<const size_t> layer_bytes,
                                 std::span<const size_t> spare_bytes);

}  // namespace qmill::engine
