#pragma once

#include <cstdint>

#include "base/float_key.h"

namespace qmill {

/// A score's key above its index's complement. The largest is the best score with the lowest index.
using Ranked = uint64_t;

constexpr Ranked ranked(float score, int index) {
  return Ranked{key_of(score)} << 32 | ~static_cast<uint32_t>(index);
}
constexpr uint32_t key_in(Ranked value) { return static_cast<uint32_t>(value >> 32); }
constexpr int index_in(Ranked value) { return static_cast<int>(~value); }

}  // namespace qmill
