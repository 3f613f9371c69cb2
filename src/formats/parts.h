// What the block formats have in common. A format's header says how its bytes split into `Parts`
// and names its `Encoding`; the GPU's layouts are written for encodings, not for formats.
#pragma once

#include <array>
#include <cstdint>

#include "base/float16.h"

namespace qmill {

/// How a code q of B bits becomes a value. `mid` is 2^(B-1).
enum class Scaling : uint8_t {
  kBlock,        ///< d * (q - mid), in blocks of 32.
  kBlockOffset,  ///< d * q + m, in blocks of 32.
  kScale16,      ///< d * scale[i / 16] * (q - mid), in blocks of 256. Scales are signed.
  kScaleMin16,   ///< d * scale[i / 16] * q - m * min[i / 16], in blocks of 256. Both have 4 bits.
  kScaleMin32,   ///< d * scale[i / 32] * q - m * min[i / 32], in blocks of 256. Both have 6 bits.
};

/// A block of N values with each field in a whole number of bytes. Unused fields are zero.
template <int N>
struct Parts {
  Half d{};
  Half m{};
  std::array<int8_t, N / 16> scale{};
  std::array<uint8_t, N / 16> min{};
  std::array<uint8_t, N> code{};
};

/// The encoding of a format whose values are evenly spaced within each group.
template <int Bits, Scaling S>
struct Linear {
  static constexpr int kBits = Bits;
  static constexpr Scaling kScaling = S;
};

/// The encoding of a format that stores each value as a `T`: float, Half or BFloat16.
template <class T>
struct Dense {
  using Value = T;
};

}  // namespace qmill
