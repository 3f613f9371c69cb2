// How both back ends find heads in tensors and caches, and sequences in a batch.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/integer.h"
#include "formats/kv_codes.h"
#include "plan/attention/prefix_table.h"
#include "qmill/kv_cache.h"

namespace qmill::attn {

/// Null for a tensor that is absent.
template <class T>
const T* data_of(const TensorView& view) {
  return view.present() ? static_cast<const T*>(view.data) : nullptr;
}

/// Heads as an [outer, tokens, heads, dim] array. The outer axis counts the sequences of a padded
/// batch, or the pages of a cache. If sequences lie end to end, a sequence's outer index is its
/// first token.
struct HeadRows {
  std::byte* data;
  int64_t outer_stride;  ///< In bytes, like the other two.
  int64_t token_stride;
  int64_t head_stride;
  int outers;
  int tokens;
  int heads;
  int dim;
  DType type;       ///< u8 for a quantized cache.
  KvType encoding;  ///< Meaningful only for a quantized cache.
  /// Whether these are 16-bit values in whole, aligned 16-byte pieces, with positive strides.
  bool aligned;

  /// From a [batch, tokens, heads, dim] view, or one without the first axis.
  static HeadRows of(const TensorView& view);
  /// From a [batch, heads, tokens, dim] view.
  static HeadRows of_head_major(TensorView view);
  static HeadRows of(const KvPages& pages, int head_dim);

  constexpr bool has(int outer) const { return outer >= 0 && outer < outers; }
  constexpr bool quantized() const { return type == DType::kU8; }

  constexpr std::byte* row(int outer, int token, int head) const {
    return data + outer * outer_stride + token * token_stride + head * head_stride;
  }

  /// In a quantized cache, the start of the `kv::Group` that has `token`.
  constexpr std::byte* group(int outer, int token, int head) const {
    return row(outer, token & -kv::Group::kTokens, head);
  }
};

/// Where a sequence lies in a `HeadRows`: its index on the outer axis, and its length.
struct Span {
  int outer;
  int tokens;
};

/// Where each sequence has its queries, or its keys.
struct Extents {
  const int* starts;   ///< Null unless the sequences lie end to end.
  const int* lengths;  ///< Null if there are `starts`, or if all have `limit` tokens.
  /// The most tokens of one sequence. With `starts`, it is the total of all sequences.
  int limit;

  /// The span is empty if the bounds are out of range.
  constexpr Span span(int sequence) const {
    if (starts == nullptr) {
      const int length = lengths != nullptr ? lengths[sequence] : limit;
      return {sequence, length >= 0 && length <= limit ? length : 0};
    }
    const int begin = starts[sequence];
    const int end = starts[sequence + 1];
    return begin >= 0 && begin <= end && end <= limit ? Span{begin, end - begin} : Span{};
  }
};

/// One head of one query token.
struct Query {
  int sequence;
  int head;
  int token;  ///< Counted within the sequence.
  int position;
  int keys;  ///< The keys of the sequence, or 0 for a token of padding.
};

struct Sequence {
  int index;
  Span queries;
  Span keys;

  constexpr int position(int query) const { return query + keys.tokens - queries.tokens; }
  constexpr Query query(int head, int token) const {
    return {index, head, token, position(token), token < queries.tokens ? keys.tokens : 0};
  }
};

struct Batch {
  int sequences;
  Extents queries;
  Extents keys;
  int max_queries;  ///< The most queries of any sequence.
  bool ragged;      ///< Whether the queries have `starts`.
  bool paged;       ///< Whether the keys and values lie in a cache.
  bool settled;     ///< As in `SequenceBatch`.
  const int* page_table;
  int64_t table_stride;
  PrefixTable prefixes;

  constexpr Sequence sequence(int index) const {
    return {index, queries.span(index), keys.span(index)};
  }

  // The key at `position` has these indices on the outer and token axes of its `HeadRows`.
  constexpr int key_outer(const Sequence& sequence, unsigned position) const {
    if (!paged) return sequence.keys.outer;
    return page_table[sequence.index * table_stride + position / kPageTokens];
  }
  constexpr int key_token(int position) const {
    return paged ? position & (kPageTokens - 1) : position;
  }

  /// In a ragged batch, the last sequence for which `reached(index, its first row)` holds, or else
  /// the first.
  template <class Predicate>
  constexpr int last_where(Predicate reached) const {
    int low = 0;
    for (int high = sequences; high - low > 1;) {
      const int middle = (low + high) / 2;
      (reached(middle, queries.starts[middle]) ? low : high) = middle;
    }
    return low;
  }
};

}  // namespace qmill::attn
