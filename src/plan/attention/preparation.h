// How both back ends take new tokens from a row of `qkv` to the cache.
#pragma once

#include "plan/attention/problem.h"

namespace qmill::attn {

/// The two channels of a pair. Pairs from `rotated_pairs` on cover the rest of the head.
struct PairChannels {
  int first;
  int second;
};

constexpr PairChannels pair_channels(RopePairing pairing, int rotated_pairs, int pair) {
  if (pairing == RopePairing::kHalves && pair < rotated_pairs) return {pair, pair + rotated_pairs};
  return {2 * pair, 2 * pair + 1};
}

/// The Hadamard transform of two values, with `sign` 1 for the first result and -1 for the second.
constexpr float butterfly(float first, float second, float sign) {
  constexpr float kFactor = std::numbers::sqrt2_v<float> / 2;
  return kFactor * first + sign * kFactor * second;
}

constexpr void butterfly(float& first, float& second) {
  const float sum = butterfly(first, second, 1);
  second = butterfly(first, second, -1);
  first = sum;
}

/// The members of a KV head are the heads that belong to it: its key, its value, then its queries.
inline constexpr int kKeyMember = 0;
inline constexpr int kValueMember = 1;
inline constexpr int kFirstQueryMember = 2;

/// The sequence and position of a row of `qkv`.
struct TokenPlace {
  Sequence sequence;
  int position;  ///< Negative for a row of padding.
};

/// What `self_attention` does to new tokens before it attends. A zero-initialized one does nothing.
struct Preparation {
  const RopeFrequency* frequencies;
  int rotated_pairs;
  float amplitude;
  RopePairing pairing;
  /// In multimodal RoPE, the first pairs that use a token's second and third position.
  int section_ends[2];
  const int* positions;  ///< Null if RoPE takes each token's place in its sequence.
  int64_t positions_stride;
  const float* query_factors;
  int last_query_factor;
  float norm_eps;
  const float* norms[kFirstQueryMember + 1];  ///< The weights of each member, or null for no norm.
  float fixed_scales[2];  ///< The fixed quantization scales of keys and of values.
  int mixed_pairs;        ///< The pairs that one Hadamard transform mixes, or 0 without it.

  static Preparation of(const SelfAttentionArgs& args);
  /// `positions` is absent, or has one or three for each token.
  static Preparation of(const Rope& rope, const TensorView& positions, const KvCache& cache,
                        const HeadNorm& norm = {});

  constexpr const float* norm_weights(int member) const {
    return norms[std::min(member, int{kFirstQueryMember})];
  }

  /// The position that RoPE takes for `pair` of the token in `row`, which lies at `position`.
  constexpr int rope_position(int pair, int row, int position) const {
    if (positions == nullptr) return position;
    return positions[row * positions_stride + (pair >= section_ends[0]) +
                     (pair >= section_ends[1])];
  }

  /// RoPE's angle for `pair` of that token, between -pi and pi.
  constexpr float radians(RopeFrequency frequency, int pair, int row, int position) const {
    position = rope_position(pair, row, position);
    const uint32_t phase =
        position * frequency.high + static_cast<uint32_t>(int64_t{position} * frequency.low >> 32);
    return static_cast<float>(static_cast<int32_t>(phase)) * (std::numbers::pi_v<float> * 0x1p-31F);
  }

  /// Does one pair's share of a stage of the Hadamard transform. The stage with `distance` 0 mixes
  /// the two channels of each pair. The later stages, one for each power of two below
  /// `mixed_pairs`, mix pairs that lie `distance` apart.
  constexpr void mix(float* head, int pair, int distance) const {
    const auto own = pair_channels(pairing, rotated_pairs, pair);
    if (distance == 0) return butterfly(head[own.first], head[own.second]);
    if ((pair & distance) != 0) return;
    const auto other = pair_channels(pairing, rotated_pairs, pair + distance);
    butterfly(head[own.first], head[other.first]);
    butterfly(head[own.second], head[other.second]);
  }

  constexpr float query_factor(int position) const {
    if (query_factors == nullptr) return 1;
    return query_factors[std::max(std::min(position, last_query_factor), 0)];
  }
};

/// Where a row of `qkv` has `member` of `kv_head`, counted in heads.
constexpr int qkv_head(const Problem& problem, int kv_head, int member) {
  if (member >= kFirstQueryMember) return kv_head * problem.group + member - kFirstQueryMember;
  return problem.queries.heads + member * problem.value_offset + kv_head;
}

constexpr TokenPlace place_of_row(const Batch& batch, int row) {
  const Sequence sequence = batch.sequence(
      batch.ragged ? batch.last_where([&](int, int start) { return start <= row; }) : row);
  const int token = row - sequence.queries.outer;
  return {sequence, token >= 0 && token < sequence.queries.tokens ? sequence.position(token) : -1};
}

}  // namespace qmill::attn
