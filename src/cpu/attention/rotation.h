#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "plan/attention/row_pass.h"

namespace qmill::cpu {

/// RoPE at one position.
class Rotation {
 public:
  Rotation(const attn::Preparation& rope, int row, int position) : rope_(rope) {
    for (int pair = 0; pair < rope.rotated_pairs; ++pair)
      set(pair, rope.radians(rope.frequencies[pair], pair, row, position));
  }

  /// With the pass's own frequencies and table.
  Rotation(const attn::RowPass& pass, const attn::TokenPlace& place, int row)
      : rope_(pass.preparation) {
    for (int pair = 0; pair < rope_.rotated_pairs; ++pair) {
      if (const float* entry = pass.table_entry(place, row, pair)) {
        cos_[pair] = entry[0];
        sin_[pair] = entry[1];
        continue;
      }
      const RopeFrequency frequency = pass.frequencies != nullptr
                                          ? pass.own_frequency(place.sequence.index, pair)
                                          : rope_.frequencies[pair];
      set(pair, rope_.radians(frequency, pair, row, place.position));
    }
  }

  void apply(std::span<float> head) const {
    for (int pair = 0; pair < rope_.rotated_pairs; ++pair) {
      const auto [first, second] = attn::pair_channels(rope_.pairing, rope_.rotated_pairs, pair);
      const float x = head[first];
      const float y = head[second];
      head[first] = x * cos_[pair] - y * sin_[pair];
      head[second] = y * cos_[pair] + x * sin_[pair];
    }
    mix(head);
  }

  /// The Hadamard transform, if there is one. It is its own inverse.
  void mix(std::span<float> head) const {
    for (int distance = 0; distance < rope_.mixed_pairs; distance = std::max(1, 2 * distance)) {
      for (int pair = 0; pair < rope_.rotated_pairs; ++pair) rope_.mix(head.data(), pair, distance);
    }
  }

 private:
  void set(int pair, float angle) {
    sin_[pair] = rope_.amplitude * std::sin(angle);
    cos_[pair] = rope_.amplitude * std::cos(angle);
  }

  const attn::Preparation& rope_;
  std::array<float, kMaxHeadDim / 2> sin_{};
  std::array<float, kMaxHeadDim / 2> cos_{};
};

}  // namespace qmill::cpu
