#pragma once

#include <bit>
#include <cstdint>

namespace qmill {

/// An integer that orders as `value` does.
constexpr uint32_t key_of(float value) {
  const auto bits = std::bit_cast<uint32_t>(value + 0.0F);  // The sum turns -0 into 0.
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

constexpr float value_of(uint32_t key) {
  return std::bit_cast<float>(key >> 31 ? key & 0x7FFFFFFF : ~key);
}

}  // namespace qmill
