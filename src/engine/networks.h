#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/drafters/draft_length.h"
#include "engine/drafters/drafter.h"
#include "engine/drafters/source.h"
#include "models/decoder.h"

namespace qmill::engine {

/// All that has weights: a model, and its drafter if it has one.
struct Networks {
  models::Placement placement;
  std::unique_ptr<models::HostWeights> host;  ///< Null if nothing lies on the host.
  models::Decoder decoder;
  int64_t parameters = 0;  ///< Of the model alone.
  std::vector<size_t> stage_bytes{};
  std::vector<size_t> layer_bytes{};    ///< What each layer takes of its stage.
  std::vector<std::string> warnings{};  ///< What the loader found wrong with the model.
  Precision activations{};              ///< The coarsest that the loader allowed any product.

  std::unique_ptr<Drafter> drafter{};
  int drafts = 0;  ///< As in `DraftSource`.
  float synthetic_rate = -1;
  DraftPolicy policy{};

  /// Those of the decoder's blocks, and then the drafter's.
  std::vector<models::StateSpec> states(KvType kv_type) const;
  /// The stage of one of those.
  size_t stage_of(size_t state) const {
    return state < decoder.blocks() ? decoder.block_stages()[state] : 0;
  }
};

/// Loads them into an arena for each stage, which is empty and may only measure. A drafter lies
/// whole on the first stage.
Networks load_networks(Stages& stages, const io::Checkpoint& checkpoint,
                       const ModelOptions& options, const DraftSource& draft,
                       const models::Placement& placement, std::span<const models::Arena> arenas,
                       const models::Loader::Progress& progress = {});

}  // namespace qmill::engine
