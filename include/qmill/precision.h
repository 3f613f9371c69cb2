#pragma once

#include <cstdint>

namespace qmill {

/// How far a product may round its operands to run on a Hopper GPU's 8-bit tensor cores, which are
/// twice as fast. It does so only where it has enough tokens to gain. Other devices ignore this.
enum class Precision : uint8_t {
  k16Bit,
  /// FP8 weights meet E4M3 activations, with a scale for each token.
  kFp8,
  /// The same, and weights of any other format are rounded to int8 with a scale for each row, as
  /// are their activations with one for each token. Experts take no such path.
  kInt8,
};

}  // namespace qmill
