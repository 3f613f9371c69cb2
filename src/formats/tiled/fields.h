#pragma once

#include <cstdint>

#include "formats/tiled/shape.h"

namespace qmill::tiled {

/// `Count` fields of `Width` bits for each row of a slab, from `OffsetBytes` on. A row pair's words
/// lie side by side. Their low halves are the even row's and their high halves the odd row's, so
/// that one fp16x2 instruction works on both.
template <int Width, int Count, int OffsetBytes = 0>
struct RowFields {
  static_assert(16 % Width == 0);
  static constexpr int kWords = ceil_div(Width * Count, 16);
  static constexpr int kOffsetBytes = OffsetBytes;
  static constexpr int kEndBytes = OffsetBytes + kRowPairs * kWords * 4;
  static constexpr int kMask = (1 << Width) - 1;

  static constexpr int word(int field) { return field * Width / 16; }
  static constexpr int bit(int field) { return field * Width % 16; }

  /// Expects zeroed memory.
  static constexpr void write(uint16_t* base, int row, int field, int value) {
    base[index(row, field)] |= value << bit(field);
  }

  static constexpr int read(const uint16_t* base, int row, int field) {
    return base[index(row, field)] >> bit(field) & kMask;
  }

 private:
  static constexpr int index(int row, int field) {
    return OffsetBytes / 2 + 2 * (row / 2 * kWords + word(field)) + row % 2;
  }
};

}  // namespace qmill::tiled
