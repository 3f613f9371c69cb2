#pragma once

#include <algorithm>
#include <cstdint>

#include "args/kv_cache.h"
#include "base/integer.h"

namespace qmill::engine {

/// What a model's memory is sized for.
struct Limits {
  int context = 0;
  int chunk = 0;
  int sequences = 0;
  int pages = 0;  ///< Of the cache, over all sequences.

  int pages_per_sequence() const { return ceil_div(context, kPageTokens); }
  /// The most tokens in a pass: a chunk, or a token of each sequence.
  int pass_tokens() const { return std::max(chunk, sequences); }
};

}  // namespace qmill::engine
