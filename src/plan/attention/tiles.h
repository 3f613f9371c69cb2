// How attention is cut into tiles of queries, and which chunks of keys each has to visit.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/divisor.h"
#include "base/integer.h"
#include "plan/attention/problem.h"

namespace qmill::attn {

/// A sequence's keys in chunks of `Keys`, numbered from the newest. Only chunks with a key that
/// some query from `first_position` to `last_position` can see are counted: first those in the
/// sliding window, then those of the sink tokens.
template <unsigned Keys>
class KeyChunks {
 public:
  /// The chunks before `first_key` are left out too.
  constexpr KeyChunks(const Visibility& visibility, int first_position, int last_position, int keys,
                      int first_key = 0)
      : end_(ceil_div<unsigned>(visibility.end(last_position, keys), Keys)) {
    const int begin = std::min<int>(visibility.begin(first_position) / Keys, end_);
    recent_ = end_ - std::max<int>(begin, std::min<int>(first_key / Keys, end_));
    count_ = recent_ + std::min<int>(ceil_div<unsigned>(visibility.sink_tokens, Keys), begin);
  }

  constexpr int count() const { return count_; }

  /// The first key of a chunk. Negative from `count` on.
  constexpr int start(int chunk) const {
    return ((chunk < recent_ ? end_ : count_) - 1 - chunk) * static_cast<int>(Keys);
  }

  /// The first chunk that starts no later than `key`, or else `count`.
  constexpr int first_up_to(int key) const {
    if (key < 0) return count_;
    const int place = key / static_cast<int>(Keys);
    return end_ - 1 - place < recent_ ? end_ - 1 - place : std::max(count_ - 1 - place, recent_);
  }

 private:
  int end_;
  int recent_ = 0;
  int count_ = 0;
};

/// Neighbouring query tokens of one sequence, by neighbouring heads of one KV head.
struct QueryTile {
  Sequence sequence;
  int first_token;
  int tokens;  ///< Includes padding, whose output is zero. It is 0 for an empty slot.
  int first_head;
  int kv_head;
  int first_channel;  ///< The first channel of the tile's slice of the values.

  constexpr int first_position() const { return sequence.position(first_token); }
  constexpr int last_position() const { return first_position() + tokens - 1; }

  /// At most `count` of its tokens, from its token `offset` on.
  constexpr QueryTile part(int offset, int count) const {
    QueryTile part = *this;
    part.first_token += offset;
    part.tokens = std::max(std::min(tokens - offset, count), 0);
    return part;
  }
};

/// The chunks of keys that a query tile visits, from the newest, and which of them need a mask.
template <unsigned Keys>
class KeyWalk {
 public:
  constexpr KeyWalk(const Visibility& visibility, const QueryTile& tile)
      : chunks_(visibility, tile.first_position(), tile.last_position(),
                tile.first_token < tile.sequence.queries.tokens ? tile.sequence.keys.tokens : 0),
        common_begin_(visibility.begin(tile.last_position())),
        common_end_(tile.first_token + tile.tokens <= tile.sequence.queries.tokens
                        ? visibility.end(tile.first_position(), tile.sequence.keys.tokens)
                        : 0) {}

  /// The first chunk from `chunk` on that a sparse pattern does not hide.
  constexpr int skip_hidden(const Visibility& visibility, const QueryTile& tile, int chunk) const {
    while (visibility.blocks.present && chunk < chunks_.count()) {
      const int first = start(chunk);
      const int key = visibility.blocks.last_seen(tile.first_head, tile.first_position(),
                                                  first + static_cast<int>(Keys) - 1);
      if (key >= first) break;
      chunk = chunks_.first_up_to(key);
    }
    return chunk;
  }

  /// The first key of a chunk. Negative after the last one.
  constexpr int start(int chunk) const { return chunks_.start(chunk); }

  /// Whether each row sees each key of the chunk that starts at `first`.
  constexpr bool sees_all(const Visibility& visibility, const QueryTile& tile, int first) const {
    return sees_all(visibility, tile, first, first + static_cast<int>(Keys));
  }

  /// The same for its keys before `end`.
  constexpr bool sees_all(const Visibility& visibility, const QueryTile& tile, int first,
                          int end) const {
    return end <= common_end_ && (first >= common_begin_ || end <= visibility.sink_tokens) &&
           (!visibility.blocks.present ||
            visibility.blocks.covers(tile.first_head, tile.last_position(), first, end - 1));
  }

 private:
  KeyChunks<Keys> chunks_;
  int common_begin_;
  int common_end_;
};

/// Maps a number, called a slot, to a query tile without a pass over the batch. The tiles form a
/// grid. A tile's rank gives its sequence and tokens, and its column gives its heads and its slice
/// of the values' channels. In a ragged batch some slots are empty.
///
/// Slots run through one section of columns after another, and a section's keys and values fit in
/// L2 together. Within a section, a sequence's last tiles come first, because under a causal mask
/// they take longest.
struct QueryTiling {
  int tile_heads;  ///< A tile's rows are ordered by token, then by head.
  int tile_tokens;
  unsigned heads_reciprocal;  ///< 2^16 / `tile_heads`, rounded up.
  int slice_channels;
  int ranks;
  int columns;
  Divisor slices{1};
  Divisor section{1};  ///< The columns of one section.
  Divisor section_slots{1};
  Divisor sequence_ranks{1};  ///< The ranks of one sequence, unless the batch is ragged.
  Divisor group{1};
  bool uniform;    ///< Whether all tiles take equally long.
  int min_tokens;  ///< A sequence with fewer queries gets no tile.

  /// For tiles whose tokens `blocks` blocks share. Each block has at most `rows` rows, up to 256,
  /// and `slice_channels` channels of the values.
  static QueryTiling of(const Problem& problem, int rows, int slice_channels, int blocks = 1);

  constexpr int slots() const { return ranks * columns; }

  /// The first rank of a sequence in a ragged batch. It follows from the sequence's index and first
  /// row alone, because each sequence gets one spare rank for its last, partly filled tile.
  constexpr int ranks_before(int sequence, int row) const { return row / tile_tokens + sequence; }

  constexpr QueryTile tile(const Problem& problem, int slot) const {
    const Batch& batch = problem.batch;
    const int rank = ranks - 1 - slot % section_slots / section;
    QueryTile found{};
    int tokens = batch.queries.limit;
    if (batch.ragged) {
      found.sequence = batch.sequence(
          batch.last_where([&](int index, int row) { return ranks_before(index, row) <= rank; }));
      const Span span = found.sequence.queries;
      tokens = span.tokens;
      found.first_token = (rank - ranks_before(found.sequence.index, span.outer)) * tile_tokens;
    } else {
      found.sequence = batch.sequence(rank / sequence_ranks);
      found.first_token = rank % sequence_ranks * tile_tokens;
    }
    if (tokens < min_tokens || found.first_token < 0 || found.first_token >= tokens) return {};

    const int column = slot / section_slots * section.value() + slot % section;
    found.tokens = std::min(tile_tokens, tokens - found.first_token);
    found.first_head = column / slices * tile_heads;
    found.kv_head = found.first_head / group;
    found.first_channel = column % slices * slice_channels;
    return found;
  }

  constexpr int rows(const QueryTile& tile) const { return tile.tokens * tile_heads; }

  constexpr Query query(const QueryTile& tile, int row) const {
    const int offset = static_cast<int>(row * heads_reciprocal >> 16);
    return tile.sequence.query(tile.first_head + row - offset * tile_heads,
                               tile.first_token + offset);
  }
};

}  // namespace qmill::attn
