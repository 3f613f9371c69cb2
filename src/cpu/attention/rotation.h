#pragma once

#include <array>
#include <cmath>
#include <span>

#include "plan/attention/preparation.h"

namespace qmill::cpu {

/// RoPE at one position.
class Rotation {
 public:
  Rotation(const attn::Preparation& rope, int row, int position)
      : pairing_(rope.pairing), pairs_(rope.rotated_pairs) {
    for (int pair = 0; pair < pairs_; ++pair) {
      const float angle = rope.radians(rope.frequencies[pair], pair, row, position);
      sin_[pair] = rope.amplitude * std::sin(angle);
      cos_[pair] = rope.amplitude * std::cos(angle);
    }
  }

  void apply(std::span<float> head) const {
    for (int pair = 0; pair < pairs_; ++pair) {
      const auto [first, second] = attn::pair_channels(pairing_, pairs_, pair);
      const float x = head[first];
      const float y = head[second];
      head[first] = x * cos_[pair] - y * sin_[pair];
      head[second] = y * cos_[pair] + x * sin_[pair];
    }
  }

 private:
  RopePairing pairing_;
  int pairs_;
  std::array<float, kMaxHeadDim / 2> sin_{};
  std::array<float, kMaxHeadDim / 2> cos_{};
};

}  // namespace qmill::cpu
