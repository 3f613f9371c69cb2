#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "engine/drafters/draft_length.h"
#include "engine/drafters/drafter.h"
#include "engine/drafters/source.h"
#include "models/decoder.h"

namespace qmill::engine {

/// All that has weights: a model, and its drafter if it has one.
struct Networks {
  std::unique_ptr<models::HostWeights> host;  ///< Null if all lies on the device.
  models::Decoder decoder;
  int64_t parameters = 0;               ///< Of the model alone.
  size_t bytes = 0;                     ///< On the device.
  std::vector<std::string> warnings{};  ///< These two are the loader's, about the model.
  Precision activations{};

  std::unique_ptr<Drafter> drafter{};
  int drafts = 0;  ///< These two are the `DraftSource`'s.
  float synthetic_rate = -1;
  DraftPolicy policy{};

  /// Those of the decoder's blocks, and then the drafter's.
  std::vector<models::StateSpec> states(KvType kv_type) const;
};

/// Loads them into `arena`, which is empty and may only measure. A drafter is never on the host.
Networks load_networks(Context& ctx, const io::Checkpoint& checkpoint, const ModelOptions& options,
                       const DraftSource& draft, const models::Placement& placement,
                       models::Arena arena, const models::Loader::Progress& progress = {});

}  // namespace qmill::engine
