#pragma once

#include <optional>

#include "io/checkpoint.h"
#include "qmill/model.h"

namespace qmill::engine {

/// The drafter that a model's options come to.
struct DraftSource {
  DrafterType type = DrafterType::kNone;
  std::optional<io::Checkpoint> file{};  ///< Of its weights, unless they are the target's.
  int drafts = 0;                        ///< The most in a round.
  float synthetic_rate = -1;             ///< As `JudgeDraftsArgs` takes it.
};

/// Throws `InvalidArgument` for options that no model could follow.
void check_speculation(const Speculation& options);
/// Whether the options leave it to qmill. A drafter that cannot be used is then no error.
bool is_automatic(const Speculation& options);

DraftSource choose_drafter(const io::Checkpoint& target, const Speculation& options);

}  // namespace qmill::engine
