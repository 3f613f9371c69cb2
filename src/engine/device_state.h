#pragma once

#include <span>
#include <vector>

#include "engine/cache/sequence.h"
#include "engine/limits.h"
#include "engine/networks.h"
#include "engine/step_tables.h"

namespace qmill::engine {

/// The stages' memory for what the blocks keep of their sequences.
class DeviceState {
 public:
  /// `arenas` has one for each stage.
  DeviceState(Stages& stages, std::span<models::Arena> arenas, const Networks& networks,
              KvType kv_type, const Limits& limits);

  std::span<const models::StateSpec> specs() const { return specs_; }
  /// Whether a layer gains from shared prefixes that spare it the reading of `keys` keys.
  bool gains_from_sparing(int64_t keys, int rows) const {
    return keys * token_bytes_ >= least_shared_bytes(rows);
  }

  /// Each block's state, for the step that `tables` describes. With `settled`, no kernel that is
  /// still running writes the tables or the cache.
  std::span<const models::BlockState> for_step(const StepTables& tables, const StepShape& shape,
                                               bool settled);

  void copy(std::span<const StateCopy> copies) const;

  /// Moves a sequence's tokens from `first + count` on down by `count` slots and positions, in
  /// every layer. It must hold all its pages, and share none. Waits for the device.
  void shift(const Sequence& sequence, int first, int count) const;

 private:
  void shift_on(size_t stage, const Sequence& sequence, int first, int count) const;

  Stages& stages_;
  const Networks& networks_;
  std::vector<models::StateSpec> specs_;    ///< One for each block.
  std::vector<models::BlockState> states_;  ///< One for each block.
  /// For each stage, f32 [sequences + snapshots, floats]. A row holds all of the stage's layers, so
  /// a snapshot is one copy there.
  std::vector<TensorView> recurrent_;
  int64_t token_bytes_ = 0;  ///< The most that a token takes in a layer without a window.
};

}  // namespace qmill::engine
