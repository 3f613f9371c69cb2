#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "plan/attention/preparation.h"

namespace qmill::cpu {

/// RoPE at one position.
class Rotation {
 public:
  Rotation(const attn::Preparation& rope, int row, int position) : rope_(rope) {
    for (int pair = 0; pair < rope.rotated_pairs; ++pair) {
      const float angle = rope.radians(rope.frequencies[pair], pair, row, position);
      sin_[pair] = rope.amplitude * std::sin(angle);
      cos_[pair] = rope.amplitude * std::cos(angle);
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
  const attn::Preparation& rope_;
  std::array<float, kMaxHeadDim / 2> sin_{};
  std::array<float, kMaxHeadDim / 2> cos_{};
};

}  // namespace qmill::cpu
