// Chooses which of a model's matrices leave its GPU.
#pragma once

#include <functional>
#include <optional>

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

}  // namespace qmill::engine
