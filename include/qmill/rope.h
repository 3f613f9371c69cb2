// Rotary position embedding: the frequencies that a model asks for, and the form that ops take.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "qmill/context.h"
#include "qmill/tensor.h"

namespace qmill {

/// The widest head that can be rotated or cached.
inline constexpr int kMaxHeadDim = 512;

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

/// Raises the base for a sequence whose `length` exceeds the original context.
struct DynamicRopeScaling {
  double factor = 1;
  int64_t original_context = 0;
  int64_t length = 0;
};

/// Keeps the frequencies that turn more than `beta_fast` times in the original context, divides by
/// `factor` those that turn fewer than `beta_slow` times, and blends the pairs in between.
struct YarnRopeScaling {
  double factor = 1;
  int64_t original_context = 0;
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;  ///< Whether the blend starts and ends at whole pairs.
  /// With u(x) = 1 + 0.1 x ln(factor), the amplitude is u(mscale) / u(mscale_all_dim) if neither is
  /// 0, and else u(1).
  double mscale = 0;
  double mscale_all_dim = 0;
};

/// Sets the amplitude alone. LongRoPE's short or long list goes into `pair_factors`.
struct LongRopeScaling {
  double factor = 1;  ///< The context over the original one.
  int64_t original_context = 0;
};

/// Pair m turns by `base^(-2m / width)` radians from one position to the next, before scaling.
struct RopeConfig {
  int width = 0;  ///< The leading channels of a head that are rotated. Even.
  double base = 10000;
  std::variant<std::monostate, LinearRopeScaling, Llama3RopeScaling, DynamicRopeScaling,
               YarnRopeScaling, LongRopeScaling>
      scaling{};
  /// Empty, or a further divisor for each pair's frequency, as in GGUF's `rope_freqs.weight`.
  std::vector<float> pair_factors{};
  /// Replaces the amplitude that `scaling` implies, as transformers' `attention_factor` does.
  std::optional<double> amplitude{};
};

/// A pair's rotation from one position to the next, as a 64-bit fraction of a turn. Whole turns
/// drop out of an integer product, so an angle is as accurate at position 10^9 as at position 1.
struct RopeFrequency {
  uint32_t low;
  uint32_t high;
};

/// The `width / 2` frequencies, for the caller to copy to the device.
std::vector<RopeFrequency> rope_frequencies(const RopeConfig& config);

/// What rotated channels are multiplied by. Unless it is stated, only YaRN and LongRoPE change it.
float rope_amplitude(const RopeConfig& config);

enum class RopePairing : uint8_t {
  kAdjacent,  ///< Channels 2m and 2m + 1: GPT-J, and Llama in GGUF files.
  kHalves,    ///< Channels m and m + width / 2: NeoX, and Llama in Hugging Face folders.
};

/// Turns each pair (x, y) into (x cos - y sin, y cos + x sin).
struct Rope {
  /// i32 [width / 2, 2], contiguous: the bytes of `rope_frequencies`. Absent, nothing is rotated.
  TensorView frequencies{};
  RopePairing pairing = RopePairing::kHalves;
  float amplitude = 1;  ///< Multiplies both cos and sin: `rope_amplitude`.
  /// With three positions a token (mRoPE): how many of the leading pairs turn with the first, and
  /// how many after them with the second. The rest turn with the third.
  std::array<int, 2> sections{};
  /// Whether the rotated channels then pass through an orthonormal Hadamard transform. That keeps
  /// every product of a query and a key, and spreads a key's outliers before a cache quantizes it.
  /// It mixes runs of as many pairs as the largest power of two that divides their count.
  bool hadamard = false;
  /// Optional f32 [any]: after the rotation, entry t multiplies the queries of a sequence's token t
  /// (log-n scaling). The last entry serves all later tokens.
  TensorView query_factors{};

  int pairs() const { return frequencies.present() ? static_cast<int>(frequencies.shape[0]) : 0; }
};

/// y = x with each head turned to its token's position. `rope` has no `query_factors`.
struct RotateArgs {
  TensorView x{};          ///< f32, f16 or bf16 [tokens, heads, head_dim], with any outer strides.
  TensorView y{};          ///< Likewise. It may be `x` itself.
  TensorView positions{};  ///< i32 [tokens, 1 or 3].
  Rope rope{};
};

void rotate(Context& ctx, const RotateArgs& args);

}  // namespace qmill
