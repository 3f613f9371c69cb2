#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "engine/logprob_buffer.h"
#include "engine/staging.h"
#include "engine/step.h"
#include "ops/logits.h"

namespace qmill::engine {

/// What a step holds from its start until it is collected.
struct Flight {
  Flight(Device device, Event::Waiting waiting)
      : patches(device), edits(device), masks(device), logprobs(device), done(device, waiting) {}

  bool wants_logprobs() const {
    return std::ranges::any_of(alternatives, [](const auto& wanted) { return wanted.has_value(); });
  }

  void adjust(Context& ctx, const TensorView& logits, const Adjustments& adjustments) {
    edit_logits(ctx, {logits, edits.put(adjustments.edits, kEditWords)});
    mask_logits(ctx, {logits, masks.put(adjustments.masks, 1 + mask_words(logits.shape[1]))});
  }

  Staging patches, edits, masks;
  LogprobBuffer logprobs;
  Event done;
  std::vector<std::optional<int>> alternatives;  ///< For each row that draws.
};

}  // namespace qmill::engine
