// Which keys a query sees and how it scores them, in the form that kernels take.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numbers>

#include "base/divisor.h"
#include "base/float16.h"
#include "base/host_device.h"
#include "plan/attention/rows.h"

namespace qmill::attn {

/// Kernels count tokens and heads in 32 bits, with room to add two counts and to round them up.
inline constexpr int kMaxCount = 1 << 29;
inline constexpr float kLog2E = std::numbers::log2e_v<float>;

/// A word whose lowest `count` bits are set, for any `count`.
template <class Word>
constexpr Word bits_below(int count) {
  return count >= int{8 * sizeof(Word)} ? ~Word{0} : (Word{1} << std::max(count, 0)) - 1;
}

/// `BlockSparsity` for kernels. A vertical is a block of keys that every later query sees.
struct BlockPattern {
  bool present;
  Divisor size{1};
  int local;
  Divisor stride{1};
  int head_step;

  /// The number of verticals of `head` before `block`, plus a constant. Only differences are used.
  constexpr int verticals_before(int head, int block) const {
    return (block + head * head_step) / stride;
  }

  /// The last key up to `key` that a query at `position` or later may see. Negative if none.
  constexpr int last_seen(int head, int position, int key) const {
    const int block = key / size;
    if (std::max(position, 0) / size - block < local) return key;
    const int end = verticals_before(head, block + 1) * stride.value() - head * head_step;
    return std::min(key, std::max(end, 0) * size.value() - 1);
  }

  /// Whether every query up to `position` may see all keys from `first` to `last`.
  constexpr bool covers(int head, int position, int first, int last) const {
    return std::max(position, 0) / size - first / size < local ||
           verticals_before(head, last / size + 1) - verticals_before(head, first / size) ==
               last / size + 1 - first / size;
  }

  template <class Word>
  constexpr Word bits(const Query& query, int first) const {
    const int width = size.value();
    const int near = (std::max(query.position, 0) / size - local + 1) * width;
    Word seen = ~bits_below<Word>(near - first);
    const int next = verticals_before(query.head, std::max(first, 0) / size) + 1;
    const int last = std::max(first + int{8 * sizeof(Word)} - 1, 0) / size;
    for (int block = next * stride.value() - query.head * head_step - 1; block <= last;
         block += stride.value()) {
      const int key = block * width - first;
      seen |= bits_below<Word>(key + width) & ~bits_below<Word>(key);
    }
    return seen;
  }
};

/// `AttentionMask` and causality, apart from the mask's tensor.
struct Visibility {
  int behind;  ///< How many positions a query looks back.
  int ahead;   ///< How many positions a query looks ahead.
  int sink_tokens;
  BlockPattern blocks;

  constexpr int begin(int position) const { return std::max(position - behind, 0); }
  constexpr int end(int position, int keys) const {
    return std::max(std::min(position + ahead + 1, keys), 0);
  }

  /// Bit i tells whether `query` sees key `first + i`. The bits of negative keys are arbitrary.
  template <class Word>
  constexpr Word bits(const Query& query, int first) const {
    const Word seen =
        bits_below<Word>(end(query.position, query.keys) - first) &
        (~bits_below<Word>(begin(query.position) - first) | bits_below<Word>(sink_tokens - first));
    return blocks.present ? seen & blocks.bits<Word>(query, first) : seen;
  }
};

/// `x * factor`, but the part of `x` beyond 2^100 is not scaled, so a finite `x` stays finite.
/// Scores that large lie so far apart that only their order counts in a softmax.
constexpr float rescale_score(float x, float factor) {
  return std::clamp(x, -0x1p100F, 0x1p100F) * (factor - 1) + x;
}

/// A bias as an exponent of 2. Masks often use the least float, which must not become infinite.
constexpr float bias_exponent(float bias) { return rescale_score(bias, kLog2E); }

/// A tensor of numbers to add to scores. As u8 it is a mask, whose 0 adds minus infinity.
struct ScoreTable {
  const std::byte* data;
  int64_t sequence_stride;  ///< In bytes, like the other two.
  int64_t head_stride;
  int64_t token_stride;
  int last_token;
  int last_column;
  DType type;
  bool relative;  ///< Whether its middle column is that of the query's own position.

  constexpr const std::byte* row(const Query& query) const {
    return data + query.sequence * sequence_stride + query.head * head_stride +
           std::min(query.token, last_token) * token_stride;
  }

  /// The column of `key`, before `clamped`.
  constexpr int column(const Query& query, int key) const {
    return relative ? key - query.position + last_column / 2 : key;
  }
  constexpr int clamped(int column) const { return std::max(std::min(column, last_column), 0); }

  QMILL_HOST_DEVICE float at(const Query& query, int key) const {
    const std::byte* start = row(query);
    const int index = clamped(column(query, key));
    if (type == DType::kU8) return start[index] != std::byte{0} ? 0 : -INFINITY;
    if (type == DType::kF32) return reinterpret_cast<const float*>(start)[index];
    const uint16_t bits = reinterpret_cast<const uint16_t*>(start)[index];
    return type == DType::kF16 ? Half{bits}.to_float() : BFloat16{bits}.to_float();
  }
};

/// `AttentionScores`, and the mask's tensor. Kernels multiply scores by log2(e), so that the
/// softmax can use exp2, and call the result an exponent.
struct Scoring {
  static constexpr int kMaxTables = 3;

  float cap_scale;   ///< If positive, a dot product x first becomes tanh(cap_scale * x).
  float log2_scale;  ///< The factor that then turns it into an exponent.
  bool plain;        ///< Whether there is no soft cap, ALiBi or table.
  int table_count;
  const float* alibi_slopes;
  const float* sink_logits;
  ScoreTable tables[kMaxTables];

  QMILL_HOST_DEVICE float exponent(const Query& query, int key, float dot) const {
    float bias = 0;
    if (alibi_slopes != nullptr) {
      bias = alibi_slopes[query.head] * static_cast<float>(key - query.position);
    }
    for (int i = 0; i < table_count; ++i) bias += tables[i].at(query, key);
    if (bias == -INFINITY) return -INFINITY;  // A hidden key's product may be NaN.
    return (cap_scale > 0 ? std::tanh(cap_scale * dot) : dot) * log2_scale + bias_exponent(bias);
  }
};

}  // namespace qmill::attn
