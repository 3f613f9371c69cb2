#pragma once

#include <algorithm>
#include <cstdint>

#include "base/integer.h"
#include "qmill/kv_cache.h"

namespace qmill::engine {

/// What a model's memory is sized for.
struct Limits {
  int context = 0;
  int chunk = 0;
  int sequences = 0;
  int pages = 0;  ///< Of the cache, over all sequences.
  /// A recurrent model's attention has a window, behind which a sequence reuses its pages in a
  /// ring.
  bool recurrent = false;
  int held_pages = 0;  ///< The most that one sequence owns.

  /// The length of a sequence's page table.
  int pages_per_sequence() const { return ceil_div(context, kPageTokens); }
  /// The most tokens in a pass: a chunk, or a token of each sequence.
  int pass_tokens() const { return std::max(chunk, sequences); }
};

}  // namespace qmill::engine
