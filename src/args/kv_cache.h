// The paged cache of keys and values, and the sequences that a step brings to it.
#pragma once

#include <cstdint>

#include "base/integer.h"
#include "qmill/tensor.h"

namespace qmill {

inline constexpr int kPageTokens = 64;

/// The length of a head's row in the cache: whole 16-byte pieces, which GPUs copy fastest.
constexpr int64_t cache_row_width(int64_t head_dim) { return round_up(head_dim, 8); }

/// One layer's pages. Both tensors are f16, or both bf16; they are contiguous and aligned to 16
/// bytes. Slots that hold no token may hold anything, NaN included, so pages need no clearing.
struct KvCache {
  TensorView keys{};    ///< [pages, kv_heads, kPageTokens, cache_row_width(head_dim)].
  TensorView values{};  ///< The same shape.
};

/// The sequences of one step, the same for every layer. All tensors are i32 on the op's device.
///
/// A sequence that brings n tokens has them at the positions from `length - n` to `length - 1`.
/// Position t lies in slot `t % kPageTokens` of page `page_table[sequence, t / kPageTokens]`.
/// A sequence with no new token, or with length 0, is padding.
struct SequenceBatch {
  TensorView lengths{};     ///< [sequences], counting the new tokens.
  TensorView page_table{};  ///< [sequences, max_pages]. Entries past a length may hold anything.
  /// Optional [sequences + 1], ascending from 0: sequence s brings the rows from `row_starts[s]` up
  /// to `row_starts[s + 1]`. Without it, it brings row s alone, which is the fastest way to decode.
  TensorView row_starts{};
};

}  // namespace qmill
