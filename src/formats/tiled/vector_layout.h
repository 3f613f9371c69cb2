// The tiled layout of the encodings with a codebook of vectors.
//
//   header   | d | scales | shifting signs | index bits from 8 on |
//   step     | index bits 0-7 | flipping signs |
//
// Kernels keep the codebook in shared memory. A vector of eight, in fp16, is one row of an
// `ldmatrix`, which deals it out to the four lanes that need it: so each lane owns four indices of
// a step, whichever lanes their values go to. A vector of four is read by the two lanes that need
// it, which own its index together. Flipping signs lie with the lane whose values they flip.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "formats/tiled/fields.h"
#include "formats/tiled/shape.h"
#include "formats/vectors.h"

namespace qmill::tiled {

/// A codebook as kernels read it.
template <class Book>
struct alignas(16) HalfCodebook {
  /// Vectors of four keep only the low byte of each fp16, so that an entry lies in one bank.
  using Bits = std::conditional_t<Book::kValues == 4, uint8_t, uint16_t>;
  /// Levels are stored times this, so that they fit, and their product with any fp16 is finite.
  static constexpr float kLevelUnit = sizeof(Bits) == 1 ? 0x1p-22F : 0x1p-6F;

  consteval HalfCodebook() {
    std::array<Bits, Book::kLevels.size()> levels{};
    for (size_t i = 0; i < levels.size(); ++i) {
      const uint16_t level = Half::from_float(Book::kLevels[i] * kLevelUnit).bits;
      levels[i] = static_cast<Bits>(level);
      if (levels[i] != level) throw "the levels of vectors of four must be from 0 to 63";
    }
    constexpr int kWidth = 16 / Book::kValues;
    Bits* next = bits;
    for (const uint16_t entry : Book::kEntries) {
      for (int shift = 0; shift < 16; shift += kWidth)
        *next++ = levels[entry >> shift & ((1 << kWidth) - 1)];
    }
  }

  Bits bits[Book::kEntries.size() * Book::kValues]{};
};

/// Who owns an index, and in which byte of which of its words. Words count through the tile.
struct IndexSlot {
  int owner;
  int word;
  int byte;
};

template <int VectorValues>
struct IndexOwners {
  static constexpr int kOwners = VectorValues == 8 ? kLanes : kLanes / 2;
  static constexpr int kStepWords = kSlabRows * kStepCols / VectorValues / kOwners / 4;
  static constexpr int kTileWords = kTileSteps * kStepWords;

  /// `vector` counts through the tile. A byte stands for a fragment, or for one of its registers.
  static constexpr IndexSlot slot(int row, int vector) {
    if constexpr (VectorValues == 8) {
      return {8 * (2 * (vector % 2) + row % 2) + row / 2, vector / 8, vector % 8 / 2};
    } else {
      return {2 * (row / 2) + vector % 2, vector / 4, vector % 4 / 2 * 2 + row % 2};
    }
  }
};

/// `Width` bits of a tile's indices, from bit `First` on. Each lies in the same byte of a word as
/// its index's low bits do, and the owners' words fill those bytes in order.
template <class Owners, int Width, int First, int OffsetBytes>
struct IndexPlane {
  static constexpr int kWidth = Width;
  static constexpr int kFirst = First;
  static constexpr int kMask = (1 << Width) - 1;
  static constexpr int kOwnerBits = Owners::kTileWords * Width;
  static constexpr int kOffsetBytes = OffsetBytes;
  static constexpr int kEndBytes = OffsetBytes + Owners::kOwners * kOwnerBits / 2;

  static constexpr void write(uint16_t* header, IndexSlot slot, int index) {
    if constexpr (Width > 0) header[half(slot)] |= (index >> First & kMask) << bit(slot);
  }

  static constexpr int read(const uint16_t* header, IndexSlot slot) {
    return Width > 0 ? (header[half(slot)] >> bit(slot) & kMask) << First : 0;
  }

 private:
  static constexpr int position(IndexSlot slot) {
    return slot.owner * kOwnerBits + slot.word * Width;
  }
  static constexpr int half(IndexSlot slot) {
    return OffsetBytes / 2 + position(slot) / 8 * 2 + slot.byte / 2;
  }
  static constexpr int bit(IndexSlot slot) { return position(slot) % 8 + 8 * (slot.byte % 2); }
};

template <VectorEncoding E>
struct Layout<E> {
  using Codebook = HalfCodebook<typename E::Codebook>;
  using Owners = IndexOwners<E::kVectorValues>;

  /// An implied sign leaves a bit free in each eight, and a group of 32 has a scale of four bits.
  /// Bit i of that is then added to the last sign of the group's i-th eight, whose parity gives it
  /// back. So a kernel finds every sign stored, in a tile that is no larger than its blocks.
  static constexpr bool kScalesInSigns = E::kSigns == Signs::kEvenFlip && E::kGroupValues == 32;
  static constexpr int kHighBits = E::kIndexBits - 8;

  using D = RowFields<16, 1>;
  using Scales = RowFields<4, kScalesInSigns ? 0 : kTileCols / E::kGroupValues, D::kEndBytes>;
  using Shifts = RowFields<1, E::kFlips ? 0 : kTileCols / E::kSignValues, Scales::kEndBytes>;
  using Middle = IndexPlane<Owners, kHighBits == 3 ? 2 : kHighBits, 8, Shifts::kEndBytes>;
  using Top = IndexPlane<Owners, kHighBits - Middle::kWidth, 8 + Middle::kWidth, Middle::kEndBytes>;

  static constexpr int kLowBytes = Owners::kOwners * Owners::kStepWords * 4;
  static constexpr int kEntryBytes = E::kVectorValues * sizeof(typename Codebook::Bits);
  static constexpr Shape kShape{
      .header_bytes = Top::kEndBytes,
      .step_bytes = kLowBytes + (E::kFlips ? kLanes * 4 : 0),
      .codebook_bytes = sizeof(Codebook),
      .table_readers = std::min(Owners::kOwners, kBankRowBytes / kEntryBytes)};

  /// A kernel takes 2 * scale + 1 times this, a fraction, so that its product with `d` is finite.
  static constexpr float kScaleUnit = 0x1p-5F;

  /// What a kernel's weights are, relative to the stored `d`'s.
  static constexpr float unit(int /*row*/) {
    return kScaleUnit * Codebook::kLevelUnit / E::Codebook::kUnit;
  }

  /// Where in either half of a lane's word the flipping signs of a register are.
  static constexpr int flip_bit(int column_pair, int odd) { return 8 * odd + column_pair; }

  /// Expects zeroed memory.
  static constexpr void write(uint16_t* tile, int row, const VectorParts& parts) {
    D::write(tile, row, 0, parts.d.bits);
    for (int g = 0; !kScalesInSigns && g < kTileCols / E::kGroupValues; ++g)
      Scales::write(tile, row, g, parts.scale[g]);
    for (int v = 0; v < kTileCols / E::kVectorValues; ++v) {
      const IndexSlot slot = Owners::slot(row, v);
      tile[low_half(slot)] |= (parts.index[v] & 0xFF) << 8 * (slot.byte % 2);
      Middle::write(tile, slot, parts.index[v]);
      Top::write(tile, slot, parts.index[v]);
    }
    for (int s = 0; s < kTileCols / E::kSignValues; ++s) {
      if constexpr (E::kFlips) {
        const int signs = parts.signs[s] ^ (kScalesInSigns ? parts.scale[s / 4] >> s % 4 << 7 : 0);
        uint16_t* halves = tile + flip_halves(row, s);
        for (int i = 0; i < 8; ++i) halves[i] |= (signs >> i & 1) << flip_bit(s % 8, row % 2);
      } else {
        Shifts::write(tile, row, s, parts.signs[s]);
      }
    }
  }

  static constexpr VectorParts read(const uint16_t* tile, int row) {
    VectorParts parts{.d = d(tile, row)};
    for (int g = 0; g < kTileCols / E::kGroupValues; ++g) parts.scale[g] = scale(tile, row, g);
    for (int s = 0; s < kTileCols / E::kSignValues; ++s) parts.signs[s] = signs(tile, row, s);
    for (int v = 0; v < kTileCols / E::kVectorValues; ++v) parts.index[v] = index(tile, row, v);
    return parts;
  }

  /// `column` counts from the start of `tile`.
  static constexpr float value(const uint16_t* tile, int row, int column, float row_scale,
                               const Codebook& codebook) {
    const int entry = index(tile, row, column / E::kVectorValues);
    const Half level{codebook.bits[entry * E::kVectorValues + column % E::kVectorValues]};
    return E::decode(d(tile, row).to_float() * (row_scale * unit(row)),
                     scale(tile, row, column / E::kGroupValues),
                     static_cast<int>(level.to_float() / Codebook::kLevelUnit),
                     signs(tile, row, column / E::kSignValues), column);
  }

 private:
  static constexpr int step_offset(int step) {
    constexpr Shape kCopy = kShape;  // Device code cannot refer to a host constant.
    return kCopy.tile_bytes(step);
  }

  /// These two give places in 16-bit units from the tile's start.
  static constexpr int low_half(IndexSlot slot) {
    const int word = slot.owner * Owners::kStepWords + slot.word % Owners::kStepWords;
    return step_offset(slot.word / Owners::kStepWords) / 2 + 2 * word + slot.byte / 2;
  }

  /// The first of the eight halves that hold one sign each of eight values.
  static constexpr int flip_halves(int row, int eight) {
    return (step_offset(eight / 8) + kLowBytes) / 2 + 2 * owner_of(row, 0).lane;
  }

  static constexpr int stored_flips(const uint16_t* tile, int row, int eight) {
    const uint16_t* halves = tile + flip_halves(row, eight);
    int signs = 0;
    for (int i = 0; i < 8; ++i) signs |= (halves[i] >> flip_bit(eight % 8, row % 2) & 1) << i;
    return signs;
  }

  static constexpr Half d(const uint16_t* tile, int row) {
    return {static_cast<uint16_t>(D::read(tile, row, 0))};
  }

  static constexpr int scale(const uint16_t* tile, int row, int group) {
    if (!kScalesInSigns) return Scales::read(tile, row, group);
    int bits = 0;
    for (int i = 0; i < 4; ++i) bits |= parity(stored_flips(tile, row, 4 * group + i)) << i;
    return bits;
  }

  static constexpr int signs(const uint16_t* tile, int row, int field) {
    if (!E::kFlips) return Shifts::read(tile, row, field);
    const int stored = stored_flips(tile, row, field);
    return kScalesInSigns ? stored ^ parity(stored) << 7 : stored;
  }

  static constexpr int index(const uint16_t* tile, int row, int vector) {
    const IndexSlot slot = Owners::slot(row, vector);
    return (tile[low_half(slot)] >> 8 * (slot.byte % 2) & 0xFF) | Middle::read(tile, slot) |
           Top::read(tile, slot);
  }
};

}  // namespace qmill::tiled
