// The tiled layouts of the formats with outer scales: FP8, int8 and NVFP4. A whole row's outer
// scale becomes a factor of the row's scale.
#pragma once

#include <bit>
#include <cstdint>

#include "formats/decode.h"
#include "formats/nvfp4.h"
#include "formats/tiled/codes.h"
#include "formats/tiled/scales.h"
#include "formats/tiled/shape.h"

namespace qmill::tiled {

/// A step holds each lane's 32 codes in eight words: for each 16 columns, the even row's four and
/// then the odd row's. These are operand A's registers in an 8-bit mma or wgmma whose activations
/// are in the order of `Int8Record::codes`.
///
/// Where a row has several outer scales, the header holds those of the tile as f32, [row pair]
/// [group][row], times a power of two that the row's scale undoes.
template <class T, int ScaleCols>
struct Layout<ByteCodes<T, ScaleCols>> {
  static constexpr int kGroups = kTileCols / ScaleCols;  ///< In the header.
  /// A row's largest scale is stored with this exponent, so that 448 times it fits fp16.
  static constexpr int kScaleExponent = 6;
  static constexpr Shape kShape{.header_bytes = kGroups * kSlabRows * int{sizeof(float)},
                                .step_bytes = kSlabRows * kStepCols,
                                .short_tiles = true};

  /// What a kernel's weights are, relative to the codes times the header's scales.
  static constexpr float unit(int /*row*/) { return 1; }

  /// Where a step keeps the codes of an even column and the next, in 16-bit units.
  static constexpr int pair_index(int row, int column) {
    const Owner owner = owner_of(row, column);
    return Plane<8, 0>::index(owner.lane, owner.column_pair / 2 * 2 + row % 2,
                              owner.column_pair % 2);
  }

  /// Where the header keeps a scale, in 16-bit units.
  static constexpr int scale_index(int row, int group) {
    return 2 * (2 * (row / 2 * kGroups + group) + row % 2);
  }

  static constexpr T stored(const uint16_t* tile, int row, int column) {
    const uint16_t pair = step_of(kShape, tile, column)[pair_index(row, column % kStepCols)];
    return {static_cast<uint8_t>(pair >> 8 * (column % 2))};
  }

  static constexpr float outer_scale(const uint16_t* tile, int row, int column, float row_scale) {
    if constexpr (kGroups == 0) {
      return row_scale;
    } else {
      const uint16_t* halves = tile + scale_index(row, column / ScaleCols);
      return std::bit_cast<float>(halves[0] | uint32_t{halves[1]} << 16) * row_scale;
    }
  }

  static constexpr float value(const uint16_t* tile, int row, int column, float row_scale) {
    return stored(tile, row, column).to_float() * outer_scale(tile, row, column, row_scale);
  }
};

/// With its sign at bit 15 and its other three bits at 9 to 11, an E2M1 code is an fp16 of 2^-14
/// times its value. The two rows' codes of a column share a byte, in which the even row's bits lie
/// that way already:
///
///     7           6             4 3              1 0
///     | even sign | odd magnitude | even magnitude | odd sign |
struct E2M1Codes : Codes<4> {
  static constexpr float kUnit = 0x1p-14F;

  /// Turns two codes into the low and the high nibble of their byte.
  static constexpr void mix(uint8_t& even, uint8_t& odd) {
    const auto low = static_cast<uint8_t>((even & 7) << 1 | odd >> 3);
    odd = (even & 8) | (odd & 7);
    even = low;
  }

  static constexpr int read(const uint16_t* step, int row, int column) {
    const int low = Codes<4>::read(step, row & ~1, column);
    const int high = Codes<4>::read(step, row | 1, column);
    return row % 2 == 0 ? (high & 8) | low >> 1 : (low & 1) << 3 | (high & 7);
  }
};

template <>
struct Layout<format::NVFP4::Encoding> {
  using E = format::NVFP4::Encoding;
  using Codes = E2M1Codes;
  using Scales = tiled::Scales<E>;

  static constexpr Shape kShape{.header_bytes = 0,
                                .step_bytes = Codes::kBytes + Scales::kStepWords * kRowPairs * 4,
                                .short_tiles = true};

  /// With this, every product of a code and a group's scale is exact in fp16.
  static constexpr float unit(int /*row*/) { return Codes::kUnit * Scales::kScaleUnit; }

  static constexpr GroupScales scales(const uint16_t* tile, int row, int column,
                                      float /*row_scale*/) {
    return Scales::read(tile, step_of(kShape, tile, column) + Codes::kBytes / 2, row,
                        column / E::kGroupValues);
  }

  static constexpr float outer_scale(const uint16_t* /*tile*/, int row, int /*column*/,
                                     float row_scale) {
    return row_scale * unit(row);
  }

  static constexpr float value(const uint16_t* tile, int row, int column, float row_scale) {
    const int code = Codes::read(step_of(kShape, tile, column), row, column % kStepCols);
    return decode<E>(0, 0, scales(tile, row, column, row_scale).scale, 0, code) *
           outer_scale(tile, row, column, row_scale);
  }
};

}  // namespace qmill::tiled
