#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "args/round.h"
#include "base/integer.h"
#include "qmill/kv_cache.h"

namespace qmill::engine {

/// The pages that hold `tokens` tokens.
constexpr int pages_for(int64_t tokens) { return static_cast<int>(ceil_div(tokens, kPageTokens)); }

/// The layers that keep the same tokens. They share a pool of page numbers and a page table.
struct PageGroup {
  int window = 0;  ///< Pages that lie wholly behind it are freed. 0 keeps all.
  int pages = 0;

  /// The first page that a token at `position` attends to.
  int first_page(int position) const {
    return window == 0 ? 0 : std::max(0, position - window + 1) / kPageTokens;
  }
};

/// What a model's memory is sized for.
struct Limits {
  int context = 0;
  int chunk = 0;
  int sequences = 0;
  std::vector<PageGroup> groups{};
  int64_t state_floats = 0;  ///< A sequence's recurrent state, over all layers.
  int snapshots = 0;         ///< The copies of such states that the prefix cache can keep.
  int drafts = 0;            ///< The most that a row has in a round of speculative decoding.

  bool recurrent() const { return state_floats > 0; }
  /// The length of a sequence's page table.
  int pages_per_sequence() const { return pages_for(context); }
  /// The most tokens in a step: a chunk, or a token of each sequence.
  int step_tokens() const { return std::max(chunk, sequences); }
  /// The most rows in a round, the most tokens, and the most places that so many rows have each.
  int round_rows() const { return std::min(sequences, Round::kMaxRows); }
  int round_tokens() const {
    return round_rows() * std::min(drafts + 1, Round::kMaxTokens / round_rows());
  }
  int round_places(int rows) const { return std::min(drafts + 1, round_tokens() / rows); }

  /// The most pages that a sequence holds during a step that brings `tokens`.
  int held_pages(int window, int tokens) const {
    if (window == 0) return pages_per_sequence();
    // The window may start inside a page.
    return std::min(pages_per_sequence(), pages_for(int64_t{window} - 1 + tokens) + 1);
  }

  /// The group of a layer with `window`: its own, or else the first, which keeps everything.
  size_t group_of(int window) const {
    const auto own = std::ranges::find(groups, window, &PageGroup::window);
    return own == groups.end() ? 0 : own - groups.begin();
  }
};

}  // namespace qmill::engine
