// Where a step keeps its codes.
//
// A code that stands alone in the low bits of 16 is an fp16 subnormal, code * 2^-24, which one
// multiply-add turns into a weight. So the aim is to isolate two codes with a single AND. The odd
// row of a pair keeps its codes four bits higher than the even row, which spares it a shift: its
// weights come out 16 times too large, and its row scale makes up for that.
#pragma once

#include <cstdint>

#include "formats/tiled/shape.h"

namespace qmill::tiled {

/// `Width` bits of each code, from bit `First` on. A lane's words lie side by side.
template <int Width, int First>
struct Plane {
  static constexpr int kWidth = Width;
  static constexpr int kFirst = First;
  static constexpr int kMask = (1 << Width) - 1;
  /// A lane has 32 codes, so as many 32-bit words as a code has bits here.
  static constexpr int kWords = Width;
  /// The planes of lower bits come first.
  static constexpr int kOffsetBytes = First * kLanes * 4;

  static constexpr int word(int column_pair) { return column_pair * Width / 8; }

  /// Where in either half of that word the bits are, for the even (0) or odd (1) row.
  static constexpr int bit(int column_pair, int odd) {
    if constexpr (Width == 8) {
      return 8 * odd;
    } else {
      const int position = column_pair * Width % 8;
      return position % 4 + position / 4 * 8 + 4 * odd;
    }
  }

  /// Where that half is, in 16-bit units from the step's start. One load takes four words.
  static constexpr int index(int lane, int word, int half) {
    constexpr int kRun = kWords < 4 ? kWords : 4;
    return kOffsetBytes / 2 + 2 * ((word / kRun * kLanes + lane) * kRun + word % kRun) + half;
  }

  static constexpr int read(const uint16_t* step, int row, int column) {
    if constexpr (Width == 0) {
      return 0;
    } else {
      const Owner owner = owner_of(row, column);
      const int bits = step[index(owner.lane, word(owner.column_pair), owner.half)];
      return (bits >> bit(owner.column_pair, row % 2) & kMask) << First;
    }
  }
};

/// Codes of 3, 5 or 6 bits are split into two planes whose widths are powers of two.
template <int Bits, bool Mapped = false>
struct Codes {
  static constexpr int kBits = Bits;
  static constexpr int kLowBits = Bits == 8 ? 8 : Bits >= 4 ? 4 : Bits >= 2 ? 2 : 1;
  using Low = Plane<kLowBits, 0>;
  using High = Plane<Bits - kLowBits, kLowBits>;

  static constexpr int kBytes = Bits * kLanes * 4;
  /// How many bits higher the odd row's code stands once it is isolated.
  static constexpr int kOddShift = Bits == 8 ? 0 : 4;

  /// The value, as fp16, of an isolated code of 1.
  static constexpr float unit(int odd) { return odd != 0 ? 0x1p-24F * (1 << kOddShift) : 0x1p-24F; }

  /// The column in whose place the planes have the code of `column`. Mapped codes select bytes four
  /// at a time, so those of one column pair trade places until they share a half.
  static constexpr int place(int column) {
    return Mapped ? (column & ~9) | (column & 1) << 3 | (column & 8) >> 3 : column;
  }

  static constexpr int read(const uint16_t* step, int row, int column) {
    return Low::read(step, row, place(column)) | High::read(step, row, place(column));
  }
};

/// Eight levels of a `Mapped` encoding, as their common sign and a byte for each magnitude.
struct LevelHalf {
  bool negative = false;
  uint32_t low = 0;
  uint32_t high = 0;
};

template <class E>
consteval LevelHalf level_half(int first_code) {
  LevelHalf half{.negative = E::level(first_code) + E::level(first_code + 7) < 0};
  for (int i = 0; i < 8; ++i) {
    const int magnitude = (half.negative ? -1 : 1) * E::level(first_code + i);
    if (magnitude < 0 || magnitude > 127)
      throw "each eight levels need one sign, and none may be -128";
    (i < 4 ? half.low : half.high) |= magnitude << 8 * (i % 4);
  }
  return half;
}

}  // namespace qmill::tiled
