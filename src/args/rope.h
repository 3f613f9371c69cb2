// Rotary position embedding: the frequencies that a model asks for, and the form that ops take.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "qmill/tensor.h"

namespace qmill {

/// Divides every frequency by `factor`.
struct LinearRopeScaling {
  double factor = 1;
};

/// Divides by `factor` the frequencies that turn fewer than `low_freq_factor` times in the original
/// context, keeps those that turn more than `high_freq_factor` times, and blends in between.
struct Llama3RopeScaling {
  double factor = 8;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  int64_t original_context = 8192;
};

/// Pair m turns by `base^(-2m / width)` radians from one position to the next, before scaling.
struct RopeConfig {
  int width = 0;  ///< The leading channels of a head that are rotated. Even.
  double base = 10000;
  std::variant<std::monostate, LinearRopeScaling, Llama3RopeScaling> scaling{};
  /// Empty, or a further divisor for each pair's frequency, as in GGUF's `rope_freqs.weight`.
  std::vector<float> pair_factors{};
};

/// A pair's rotation from one position to the next, as a 64-bit fraction of a turn. Whole turns
/// drop out of an integer product, so an angle is as accurate at position 10^9 as at position 1.
struct RopeFrequency {
  uint32_t low;
  uint32_t high;

  /// The angle at `position`, between -pi and pi.
  constexpr float radians_at(uint32_t position) const {
    const auto phase = position * high + static_cast<uint32_t>(uint64_t{position} * low >> 32);
    return static_cast<float>(static_cast<int32_t>(phase)) * (6.2831853071795865F * 0x1p-32F);
  }
};

/// The `width / 2` frequencies, for the caller to copy to the device.
std::vector<RopeFrequency> rope_frequencies(const RopeConfig& config);

enum class RopePairing : uint8_t {
  kAdjacent,  ///< Channels 2m and 2m + 1: GPT-J, and Llama in GGUF files.
  kHalves,    ///< Channels m and m + width / 2: NeoX, and Llama in Hugging Face folders.
};

/// The two channels of a pair. Pairs from `rotated_pairs` on cover the rest of the head.
struct PairChannels {
  int first;
  int second;
};

constexpr PairChannels pair_channels(RopePairing pairing, int rotated_pairs, int pair) {
  if (pairing == RopePairing::kHalves && pair < rotated_pairs) return {pair, pair + rotated_pairs};
  return {2 * pair, 2 * pair + 1};
}

/// Turns each pair (x, y) into (x cos - y sin, y cos + x sin).
struct Rope {
  /// i32 [width / 2, 2], contiguous: the bytes of `rope_frequencies`. Absent, nothing is rotated.
  TensorView frequencies{};
  RopePairing pairing = RopePairing::kHalves;

  int pairs() const { return frequencies.present() ? static_cast<int>(frequencies.shape[0]) : 0; }
};

}  // namespace qmill
