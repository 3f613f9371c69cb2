// E4M3, the eight-bit float of FP8 weights and of NVFP4's block scales.
//
//   | sign | 4 bits of exponent | 3 of fraction |      It has no infinity. 0x7F and 0xFF are NaN.
#pragma once

#include <cstdint>
#include <limits>

#include "base/float16.h"

namespace qmill {

struct Float8 {
  static constexpr uint8_t kNan = 0x7F;
  /// In the place of an fp16's, the exponent and the fraction read as this much of the value.
  static constexpr float kInHalf = 0x1p-8F;

  uint8_t bits;

  constexpr bool is_nan() const { return (bits & kNan) == kNan; }

  /// Reads a NaN as 480.
  constexpr float magnitude() const {
    return Half{static_cast<uint16_t>((bits & 0x7F) << 7)}.to_float() / kInHalf;
  }

  constexpr float to_float() const {
    if (is_nan()) return std::numeric_limits<float>::quiet_NaN();
    return bits < 0x80 ? magnitude() : -magnitude();
  }
};

}  // namespace qmill
