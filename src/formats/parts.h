// What the block formats have in common. A format's header says how its bytes split into `Parts`
// and names its `Encoding`; the GPU's layouts are written for encodings, not for formats.
// Encodings in which a code stands for several values are in vectors.h.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "base/float16.h"
#include "base/integer.h"
#include "formats/float8.h"

namespace qmill {

/// How a code q becomes a value. Its encoding gives each code a signed `level`.
enum class Scaling : uint8_t {
  kBlock,        ///< d * level, in blocks of 32.
  kBlockOffset,  ///< d * q + m, in blocks of 32.
  kBlockZero,    ///< d * (q - min), in blocks of 32, 64 or 128. min is at most 2^bits.
  kLongBlock,    ///< d * level, in blocks of 64, 128 or 256.
  kFloat8,       ///< scale[i / 16] / 2 * level, in blocks of 64. Scales are `Float8` magnitudes.
  kExponent,     ///< 2^scale * level, in blocks of 32.
  kScale16,      ///< d * scale[i / 16] * level, in blocks of 256. Scales are signed.
  kScale32,      ///< d * scale[i / 32] * level, in blocks of 256. Scales are signed.
  kScaleMin16,   ///< d * scale[i / 16] * q - m * min[i / 16], in blocks of 256. Both have 4 bits.
  kScaleMin32,   ///< d * scale[i / 32] * q - m * min[i / 32], in blocks of 256. Both have 6 bits.
};

/// A block of N values with each field in a whole number of bytes. Unused fields are zero.
template <int N>
struct Parts {
  Half d{};
  Half m{};
  std::array<int8_t, N / 16> scale{};
  std::array<uint16_t, N / 16> min{};
  std::array<uint8_t, N> code{};
};

/// The encoding of a format whose values are evenly spaced within each group.
template <int Bits, Scaling S,
          int GroupValues = (S == Scaling::kScale16 || S == Scaling::kScaleMin16 ? 16 : 32)>
struct Linear {
  static constexpr int kBits = Bits;
  static constexpr Scaling kScaling = S;
  /// The number of consecutive values that share a scale.
  static constexpr int kGroupValues = GroupValues;

  static constexpr int level(int code) { return code - (1 << (Bits - 1)); }
};

/// The encoding of the binary and ternary formats. Their levels are -1 and 1, or -1 to 2.
template <int Bits, int GroupValues>
struct Narrow : Linear<Bits, Scaling::kLongBlock, GroupValues> {
  static constexpr int level(int code) { return (Bits == 1 ? 2 * code : code) - 1; }
};

/// The encoding of a format whose codes pick one of the 16 signed bytes `Table::kLevels`.
template <class Table, Scaling S>
struct Mapped {
  static constexpr int kBits = 4;
  static constexpr Scaling kScaling = S;
  static constexpr int kGroupValues = S == Scaling::kFloat8 ? 16 : 32;
  static constexpr std::array<int8_t, 16> kLevels = Table::kLevels;

  /// Works on constants, because a GPU cannot index an array of the host's.
  static constexpr int level(int code) {
    return static_cast<int8_t>((code < 8 ? kFirstLevels : kLastLevels) >> 8 * (code % 8));
  }

 private:
  static constexpr uint64_t kFirstLevels = std::bit_cast<std::array<uint64_t, 2>>(kLevels)[0];
  static constexpr uint64_t kLastLevels = std::bit_cast<std::array<uint64_t, 2>>(kLevels)[1];
};

/// The encoding of a format that stores each value as a `T`: float, Half or BFloat16.
template <class T>
struct Dense {
  using Value = T;
};

struct Int8 {
  uint8_t bits;

  constexpr float to_float() const { return static_cast<int8_t>(bits); }
};

/// The encoding of `Float8` or `Int8` values, of which each `ScaleCols` in a row share an outer
/// scale.
template <class T, int ScaleCols>
struct ByteCodes : Dense<T> {};

template <class E>
concept DenseEncoding = requires {
  typename E::Value;
};

/// `Linear`, `Narrow` or `Mapped`: each value has a code of its own.
template <class E>
concept ScalarEncoding = requires {
  E::kScaling;
};

template <class E, Scaling... S>
concept ScaledBy = ScalarEncoding<E> &&((E::kScaling == S) || ...);

template <class E>
concept MappedEncoding = ScalarEncoding<E> && requires {
  E::kLevels;
};

/// No row is longer.
inline constexpr int kWholeRow = 1 << 24;

/// An outer scale is an f32 factor of a run of a row's values, which no block holds. This is how
/// long the runs are, or 0 for an encoding without outer scales.
template <class E>
inline constexpr int kOuterScaleCols = ScaledBy<E, Scaling::kFloat8> ? kWholeRow : 0;

template <class T, int ScaleCols>
inline constexpr int kOuterScaleCols<ByteCodes<T, ScaleCols>> = ScaleCols;

template <class F>
concept OuterScaledFormat = kOuterScaleCols<typename F::Encoding>
!= 0;

/// How many a row has.
template <class F>
constexpr int64_t count_outer_scales(int64_t cols) {
  if constexpr (OuterScaledFormat<F>) {
    return ceil_div(cols, kOuterScaleCols<typename F::Encoding>);
  } else {
    return 0;
  }
}

}  // namespace qmill
