#pragma once

#include <span>
#include <vector>

#include "engine/cache/sequence.h"
#include "engine/limits.h"
#include "engine/step_tables.h"
#include "models/blocks/block.h"

namespace qmill::engine {

/// The device's memory for what the blocks keep of their sequences.
class DeviceState {
 public:
  DeviceState(models::Arena& arena, std::vector<models::StateSpec> specs, const Limits& limits);

  std::span<const models::StateSpec> specs() const { return specs_; }
  /// Whether a layer gains from shared prefixes that spare it the reading of `keys` keys.
  bool gains_from_sparing(int64_t keys, int rows) const {
    return keys * token_bytes_ >= least_shared_bytes(rows);
  }

  /// Each block's state, for the step that `tables` describes. With `settled`, no kernel that is
  /// still running writes the tables or the cache.
  std::span<const models::BlockState> for_step(const StepTables& tables, const StepShape& shape,
                                               bool settled);

  void copy(Context& ctx, std::span<const StateCopy> copies) const;

  /// Moves a sequence's tokens from `first + count` on down by `count` slots and positions, in
  /// every layer. It must hold all its pages, and share none. Waits for the device.
  void shift(Context& ctx, const Sequence& sequence, int first, int count) const;

 private:
  std::vector<models::StateSpec> specs_;  ///< These three have an entry for each block.
  std::vector<models::BlockState> states_;
  std::vector<size_t> groups_;
  int64_t token_bytes_ = 0;  ///< The most that a token takes in a layer without a window.
  /// f32 [sequences + snapshots, state_floats]. A row holds all layers, so a snapshot is one copy.
  TensorView recurrent_;
};

}  // namespace qmill::engine
