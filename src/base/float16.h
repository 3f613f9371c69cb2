// The 16-bit floats as storage types. Conversions round to nearest, ties to even. They are
// constexpr so that device code can call them too; kernels' hot paths use the hardware's.
#pragma once

#include <bit>
#include <cstdint>

namespace qmill {

struct Half {
  uint16_t bits;

  static constexpr Half from_float(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    const uint32_t sign = (word >> 16) & 0x8000;
    const uint32_t magnitude = word & 0x7FFFFFFF;
    uint32_t result = 0;
    if (magnitude >= 0x47800000) {  // 65536 and beyond.
      result = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
    } else if (magnitude < 0x38800000) {  // Subnormal: adding 0.5 rounds to a multiple of 2^-24.
      result = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000;
    } else {
      result = (magnitude - 0x38000000 + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    }
    return {static_cast<uint16_t>(sign | result)};
  }

  constexpr float to_float() const {
    const uint32_t sign = uint32_t{bits & 0x8000U} << 16;
    const uint32_t magnitude = bits & 0x7FFFU;
    if (magnitude < 0x400) {
      const float subnormal = static_cast<float>(magnitude) * 0x1p-24F;
      return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(subnormal));
    }
    const uint32_t rebias = magnitude >= 0x7C00 ? 0x70000000 : 0x38000000;
    return std::bit_cast<float>(sign | ((magnitude << 13) + rebias));
  }
};

struct BFloat16 {
  uint16_t bits;

  static constexpr BFloat16 from_float(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    if ((word & 0x7FFFFFFF) > 0x7F800000) return {static_cast<uint16_t>((word >> 16) | 0x40)};
    return {static_cast<uint16_t>((word + 0x7FFF + ((word >> 16) & 1)) >> 16)};
  }

  constexpr float to_float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

}  // namespace qmill
