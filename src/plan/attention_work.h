// How both back ends find their way in a batch and a cache, once the lengths can be read.
#pragma once

#include <algorithm>
#include <cstdint>

#include "args/kv_cache.h"
#include "base/integer.h"

namespace qmill {

struct CacheLayout {
  uint16_t* keys;
  uint16_t* values;
  int pages;
  int kv_heads;
  int width;
  DType type;

  static CacheLayout of(const KvCache& cache) {
    return {.keys = static_cast<uint16_t*>(cache.keys.data),
            .values = static_cast<uint16_t*>(cache.values.data),
            .pages = static_cast<int>(cache.keys.shape[0]),
            .kv_heads = static_cast<int>(cache.keys.shape[1]),
            .width = static_cast<int>(cache.keys.shape[3]),
            .type = cache.keys.dtype};
  }

  constexpr bool has(int page) const { return page >= 0 && page < pages; }

  /// Where `keys` and `values` have the slot of `position`, which lies in `page`.
  constexpr int64_t offset(int page, int kv_head, unsigned position) const {
    return ((int64_t{page} * kv_heads + kv_head) * kPageTokens + position % kPageTokens) * width;
  }
};

struct SequenceSpan {
  int first_row;
  int rows;
  int length;  ///< 0 for padding, and for a sequence that does not fit its rows or pages.

  constexpr bool operator==(const SequenceSpan&) const = default;
};

struct TokenPlace {
  int sequence;
  int position;  ///< Negative for a row of padding.
  bool alone;    ///< Whether its sequence brings no other token.
};

template <class Int>
struct BasicBatchLayout {
  const Int* lengths;
  const Int* page_table;
  const Int* row_starts;  ///< Null when each sequence has one row.
  int64_t table_stride;
  int capacity;  ///< The positions that a row of the table covers.
  int sequences;
  int tokens;

  static BasicBatchLayout of(const SequenceBatch& batch, int64_t tokens) {
    return {.lengths = static_cast<const int*>(batch.lengths.data),
            .page_table = static_cast<const int*>(batch.page_table.data),
            .row_starts = static_cast<const int*>(batch.row_starts.present() ? batch.row_starts.data
                                                                             : nullptr),
            .table_stride = batch.page_table.strides[0],
            .capacity = static_cast<int>(batch.page_table.shape[1] * kPageTokens),
            .sequences = static_cast<int>(batch.lengths.shape[0]),
            .tokens = static_cast<int>(tokens)};
  }

  /// For a GPU kernel that reads the batch both before and after the kernel that writes it has
  /// ended.
  constexpr BasicBatchLayout<volatile int> uncached() const {
    return {lengths, page_table, row_starts, table_stride, capacity, sequences, tokens};
  }

  constexpr int row_start(int index) const {
    if (row_starts == nullptr) return index;
    return row_starts[index];
  }

  constexpr SequenceSpan span(int index) const {
    const int length = lengths[index];
    const int begin = row_start(index);
    const int end = row_start(index + 1);
    if (begin < 0 || end < begin || end > tokens) return {};
    return {begin, end - begin, length >= end - begin && length <= capacity ? length : 0};
  }

  constexpr int page(int index, unsigned position) const {
    return page_table[index * table_stride + position / kPageTokens];
  }

  /// The last sequence for which `reached(index)` holds, or else the first.
  template <class Predicate>
  constexpr int last_where(Predicate reached) const {
    int low = 0;
    for (int high = sequences; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (reached(middle)) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  constexpr TokenPlace place(int token) const {
    const int index = last_where([&](int other) { return row_start(other) <= token; });
    const auto [first_row, rows, length] = span(index);
    const int rows_left = first_row + rows - token;
    if (token < first_row || rows_left <= 0) return {index, -1, false};
    return {index, length - rows_left, rows == 1};
  }
};

using BatchLayout = BasicBatchLayout<int>;

/// A run of the queries of one sequence that read one KV head. They are numbered as the rows of a
/// [tokens * group, head_dim] matrix, so even a single token fills several rows of a tile.
struct QueryTile {
  int sequence;
  int kv_head;
  int first_row;
  int rows;           ///< 0 for an empty slot.
  int token_to_keys;  ///< Added to a token's index in the batch, gives the keys that it sees.
  int keys;           ///< Those that the last row sees.
  int common_keys;    ///< Those that every row sees.

  constexpr int keys_of(int row, unsigned group) const {
    return static_cast<int>((first_row + row) / group) + token_to_keys;
  }
};

/// Cuts a batch into query tiles without a pass over its sequences. Each sequence starts at a slot
/// that follows from its first row alone, and has a spare one for its last, partly filled tile.
struct QueryTiling {
  int kv_heads;
  int group;  ///< The query heads of one KV head.
  int tile_rows;

  /// The slots of one KV head that come before `sequence`, whose first token is `token`.
  constexpr int slots_before(int sequence, int token) const {
    return static_cast<int>(static_cast<unsigned>(token) * group / tile_rows) + sequence;
  }

  constexpr int64_t slots(int sequences, int tokens) const {
    return int64_t{slots_before(sequences, tokens)} * kv_heads;
  }

  /// The tile in `slot`. A sequence's last tiles, which take longest, come first. Sequences of
  /// fewer than `min_tokens` tokens get none.
  constexpr QueryTile tile(const BatchLayout& batch, int slot, int min_tokens = 1) const {
    const int rank = slots_before(batch.sequences, batch.tokens) - 1 - slot / kv_heads;
    const int index = batch.last_where(
        [&](int other) { return slots_before(other, batch.row_start(other)) <= rank; });
    const SequenceSpan span = batch.span(index);
    const int number = rank - slots_before(index, span.first_row);
    const int rows = span.rows * group;
    if (span.length == 0 || span.rows < min_tokens) return {};
    if (number < 0 || number >= ceil_div(rows, tile_rows)) return {};

    QueryTile found{};
    found.sequence = index;
    found.kv_head = slot % kv_heads;
    found.first_row = span.first_row * group + number * tile_rows;
    found.rows = std::min(tile_rows, rows - number * tile_rows);
    found.token_to_keys = span.length - span.rows - span.first_row + 1;
    found.keys = found.keys_of(found.rows - 1, group);
    found.common_keys = found.keys_of(0, group);
    return found;
  }
};

}  // namespace qmill
