#pragma once

#include <cstdint>

namespace qmill {

/// How far a product may round its operands to run on a Hopper GPU's 8-bit tensor cores, which are
/// twice as fast. It does so only where it has enough tokens to gain. Other devices ignore this.
enum class Precision : uint8_t {
  k16Bit,
  /// The FP8 and int8 weights of qmill/scaled.h meet activations of their own type, with a scale
  /// for each token.
  kNative,
  /// The same, and any other weights but experts are rounded to int8 with a scale for each row.
  kInt8,
};

}  // namespace qmill
