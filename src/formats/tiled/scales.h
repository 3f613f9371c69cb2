// Where a tile keeps its scales, for each kind of `Scaling`.
//
// Every 32-bit word holds a field of the even row in its low half and the same field of the odd row
// in its high half, so that one fp16x2 instruction works on both. The four lanes of a row pair read
// the same words. `d` and `m` are stored times a power of two, which packing picks for each row to
// lift the largest to the top of fp16's range; that is exact, and the row's scale undoes it.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>

#include "formats/decode.h"
#include "formats/parts.h"
#include "formats/tiled/fields.h"
#include "formats/tiled/shape.h"

namespace qmill::tiled {

/// What applies to one group of values. Fields that a `Scaling` lacks are zero.
struct GroupScales {
  Half d{};
  Half m{};
  int scale = 0;
  int min = 0;
};

/// The sizes of a `Scaling`'s fields, and access to one row's halves of them.
template <int HeaderWords, int StepWords>
struct ScaleWords {
  /// For each row pair.
  static constexpr int kHeaderWords = HeaderWords;
  static constexpr int kStepWords = StepWords;

  template <class U16>
  static constexpr U16& in_header(U16* header, int row, int word) {
    return header[2 * (row / 2 * HeaderWords + word) + row % 2];
  }

  template <class U16>
  static constexpr U16& in_step(U16* scales, int row, int word) {
    return scales[2 * (row / 2 * StepWords + word) + row % 2];
  }
};

/// `write` and `read` take the tile's header, the scales of the step that holds the group, a row of
/// the slab and a group of the tile. `write` expects zeroed memory. A kernel takes the integer
/// scale times `kScaleUnit`, a fraction, so that its product with `d` cannot overflow.
template <class Encoding>
struct Scales;

/// Step: d of each of two groups.
template <ScaledBy<Scaling::kBlock> E>
struct Scales<E> : ScaleWords<0, 2> {
  static constexpr float kScaleUnit = 1;

  static constexpr void write(uint16_t* /*header*/, uint16_t* step, int row, int group,
                              const GroupScales& scales) {
    in_step(step, row, group % 2) = scales.d.bits;
  }

  static constexpr GroupScales read(const uint16_t* /*header*/, const uint16_t* step, int row,
                                    int group) {
    return {.d = {in_step(step, row, group % 2)}};
  }
};

/// Step: d and m of each of two groups.
template <ScaledBy<Scaling::kBlockOffset> E>
struct Scales<E> : ScaleWords<0, 4> {
  static constexpr float kScaleUnit = 1;

  static constexpr void write(uint16_t* /*header*/, uint16_t* step, int row, int group,
                              const GroupScales& scales) {
    in_step(step, row, 2 * (group % 2)) = scales.d.bits;
    in_step(step, row, 2 * (group % 2) + 1) = scales.m.bits;
  }

  static constexpr GroupScales read(const uint16_t* /*header*/, const uint16_t* step, int row,
                                    int group) {
    return {.d = {in_step(step, row, 2 * (group % 2))},
            .m = {in_step(step, row, 2 * (group % 2) + 1)}};
  }
};

/// Each group's d and zero point: in the header if a group is longer than a step, else in the step.
template <ScaledBy<Scaling::kBlockZero> E>
struct Scales<E> {
  static constexpr bool kInHeader = E::kGroupValues > kStepCols;
  static constexpr int kGroups = (kInHeader ? kTileCols : kStepCols) / E::kGroupValues;
  using D = RowFields<16, kGroups>;
  using Zeros = RowFields<2 * E::kBits, kGroups, D::kEndBytes>;

  static constexpr int kHeaderWords = kInHeader ? D::kWords + Zeros::kWords : 0;
  static constexpr int kStepWords = kInHeader ? 0 : D::kWords + Zeros::kWords;
  static constexpr float kScaleUnit = 1;

  static constexpr void write(uint16_t* header, uint16_t* step, int row, int group,
                              const GroupScales& scales) {
    D::write(kInHeader ? header : step, row, group % kGroups, scales.d.bits);
    Zeros::write(kInHeader ? header : step, row, group % kGroups, scales.min);
  }

  static constexpr GroupScales read(const uint16_t* header, const uint16_t* step, int row,
                                    int group) {
    const uint16_t* base = kInHeader ? header : step;
    return {.d = {static_cast<uint16_t>(D::read(base, row, group % kGroups))},
            .min = Zeros::read(base, row, group % kGroups)};
  }
};

/// Each group's d, likewise. A kernel's levels are one apart, so those of one bit are halved.
template <ScaledBy<Scaling::kLongBlock> E>
struct Scales<E> {
  static constexpr bool kInHeader = E::kGroupValues > kStepCols;
  static constexpr int kGroups = kInHeader ? kTileCols / E::kGroupValues : 1;
  using D = RowFields<16, kGroups>;

  static constexpr int kHeaderWords = kInHeader ? D::kWords : 0;
  static constexpr int kStepWords = kInHeader ? 0 : D::kWords;
  static constexpr float kScaleUnit = 1.0F / (E::level(1) - E::level(0));

  static constexpr void write(uint16_t* header, uint16_t* step, int row, int group,
                              const GroupScales& scales) {
    D::write(kInHeader ? header : step, row, group % kGroups, scales.d.bits);
  }

  static constexpr GroupScales read(const uint16_t* header, const uint16_t* step, int row,
                                    int group) {
    return {.d = {static_cast<uint16_t>(D::read(kInHeader ? header : step, row, group % kGroups))}};
  }
};

/// Step: a byte for each of its groups.
template <class E, int HeaderWords>
struct BytePerGroup : ScaleWords<HeaderWords, kStepCols / E::kGroupValues / 2> {
  static constexpr int kGroups = kStepCols / E::kGroupValues;
  using Bytes = RowFields<8, kGroups>;

  static constexpr void write_byte(uint16_t* step, int row, int group, int byte) {
    Bytes::write(step, row, group % kGroups, byte);
  }

  static constexpr int read_byte(const uint16_t* step, int row, int group) {
    return Bytes::read(step, row, group % kGroups);
  }
};

/// A group's byte is its `scale`, and there is no header.
template <class E>
struct ScaleBytes : BytePerGroup<E, 0> {
  static constexpr void write(uint16_t* /*header*/, uint16_t* step, int row, int group,
                              const GroupScales& scales) {
    ScaleBytes::write_byte(step, row, group, scales.scale & 0xFF);
  }

  static constexpr GroupScales read(const uint16_t* /*header*/, const uint16_t* step, int row,
                                    int group) {
    return {.scale = ScaleBytes::read_byte(step, row, group)};
  }
};

/// A kernel lifts the largest E4M3 number to the top of fp16's range.
template <ScaledBy<Scaling::kFloat8> E>
struct Scales<E> : ScaleBytes<E> {
  static constexpr float kScaleUnit = 0x1p7F;
};

/// A group's byte, which is `scale` here, says how far its exponent lies below its row's top one.
/// A kernel scales by 2^(15 - byte), or by zero once that is not a normal number.
template <ScaledBy<Scaling::kExponent> E>
struct Scales<E> : ScaleBytes<E> {
  static constexpr float kScaleUnit = 1;
  /// A row's scale is 2^(top + kRise), which makes up for that 2^15 and the codes' 2^-24.
  static constexpr int kRise = 9;
  static constexpr int kMaxExponent = 127;

  /// For a row whose largest exponent is `largest`. Beyond fp32's range, its products overflow.
  static constexpr float row_scale(int largest) {
    return largest + kRise <= kMaxExponent ? power_of_two(largest + kRise)
                                           : std::numeric_limits<float>::infinity();
  }

  static constexpr int top(float row_scale) {
    const int exponent = (std::bit_cast<int>(row_scale) >> 23) - 127;
    return exponent > kMaxExponent ? kMaxExponent : exponent - kRise;
  }
};

/// Header: d. A group's byte is its scale plus 128.
template <ScaledBy<Scaling::kScale16, Scaling::kScale32> E>
struct Scales<E> : BytePerGroup<E, 1> {
  static constexpr float kScaleUnit = 0x1p-7F;

  static constexpr void write(uint16_t* header, uint16_t* step, int row, int group,
                              const GroupScales& scales) {
    Scales::in_header(header, row, 0) = scales.d.bits;
    Scales::write_byte(step, row, group, scales.scale + 128);
  }

  static constexpr GroupScales read(const uint16_t* header, const uint16_t* step, int row,
                                    int group) {
    return {.d = {Scales::in_header(header, row, 0)},
            .scale = Scales::read_byte(step, row, group) - 128};
  }
};

/// Header: d and m. A group's byte has its min in the low four bits and its scale in the high four.
template <ScaledBy<Scaling::kScaleMin16> E>
struct Scales<E> : BytePerGroup<E, 2> {
  static constexpr float kScaleUnit = 0x1p-4F;

  static constexpr void write(uint16_t* header, uint16_t* step, int row, int group,
                              const GroupScales& scales) {
    Scales::in_header(header, row, 0) = scales.d.bits;
    Scales::in_header(header, row, 1) = scales.m.bits;
    Scales::write_byte(step, row, group, scales.scale << 4 | scales.min);
  }

  static constexpr GroupScales read(const uint16_t* header, const uint16_t* step, int row,
                                    int group) {
    const int byte = Scales::read_byte(step, row, group);
    return {{Scales::in_header(header, row, 0)},
            {Scales::in_header(header, row, 1)},
            byte >> 4,
            byte & 15};
  }
};

/// Header: d, m, and a word for each of the groups 0 to 5, whose halves are
///
///     15      10 9        4 3       0
///     |   min   |  scale   |  spare  |
///
/// The spare bits of the first three words, lowest first, hold the scale and min of group 6, and
/// those of the last three group 7. So the tile is no larger than its blocks.
template <ScaledBy<Scaling::kScaleMin32> E>
struct Scales<E> : ScaleWords<8, 0> {
  static constexpr float kScaleUnit = 0x1p-6F;
  static constexpr int kFirstGroupWord = 2;
  static constexpr int kWholeGroups = 6;

  /// The first of the three words that hold group 6 or 7.
  static constexpr int first_spare_word(int group) {
    return kFirstGroupWord + 3 * (group - kWholeGroups);
  }

  static constexpr void write(uint16_t* header, uint16_t* /*step*/, int row, int group,
                              const GroupScales& scales) {
    in_header(header, row, 0) = scales.d.bits;
    in_header(header, row, 1) = scales.m.bits;
    const int bits = scales.min << 6 | scales.scale;
    if (group < kWholeGroups) {
      in_header(header, row, kFirstGroupWord + group) |= bits << 4;
      return;
    }
    for (int i = 0; i < 3; ++i) {
      in_header(header, row, first_spare_word(group) + i) |= bits >> 4 * i & 15;
    }
  }

  static constexpr GroupScales read(const uint16_t* header, const uint16_t* /*step*/, int row,
                                    int group) {
    int bits = 0;
    if (group < kWholeGroups) {
      bits = in_header(header, row, kFirstGroupWord + group) >> 4;
    } else {
      for (int i = 0; i < 3; ++i) {
        bits |= (in_header(header, row, first_spare_word(group) + i) & 15) << 4 * i;
      }
    }
    return {{in_header(header, row, 0)}, {in_header(header, row, 1)}, bits & 63, bits >> 6};
  }
};

}  // namespace qmill::tiled
