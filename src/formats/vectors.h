// What the IQ1, IQ2 and IQ3 formats have in common. In a block of 256 values, each run of four or
// eight is an entry of a codebook, and
//
//   value = d * unit * (2 * scale + 1) * level,
//
// where the level is the entry's, changed by a sign bit. A codebook is a struct of `kValues`, the
// length of its vectors; `kUnit`; `kLevels`; and `kEntries`, in which each vector is 16 bits: equal
// fields, from the lowest on, that index `kLevels`.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "base/float16.h"
#include "formats/bit_planes.h"

namespace qmill {

enum class Signs : uint8_t {
  kFlip,      ///< Each value has a bit that negates it.
  kEvenFlip,  ///< The same, but the last bit of each eight is implied: it makes their count even.
  kShift8,    ///< Eight values share a bit. Their levels are one less if it is set, else one more.
  kShift32,   ///< The same for 32 values.
};

/// Whether an odd number of a byte's bits are set.
constexpr int parity(int byte) { return 0x6996 >> ((byte ^ byte >> 4) & 15) & 1; }

/// The encoding. A scale has at most four bits, and `GroupValues` values share it.
template <class Book, int GroupValues, Signs S>
struct Vectors {
  using Codebook = Book;
  static constexpr int kVectorValues = Book::kValues;
  static constexpr int kIndexBits = std::countr_zero(Book::kEntries.size());
  static constexpr int kGroupValues = GroupValues;
  static constexpr Signs kSigns = S;
  static constexpr bool kFlips = S == Signs::kFlip || S == Signs::kEvenFlip;
  /// The values that one field of signs covers.
  static constexpr int kSignValues = S == Signs::kShift32 ? 32 : 8;

  /// The level of value `i` of a block before its sign applies, if its vector is entry `index`.
  static constexpr int entry_level(int index, int i) {
    constexpr int kWidth = 16 / kVectorValues;
    return Book::kLevels[Book::kEntries[index] >> kWidth * (i % kVectorValues) &
                         ((1 << kWidth) - 1)];
  }

  /// Value `i` of a block, from the fields that cover it. Every product fits fp32.
  static constexpr float decode(float d, int scale, int entry_level, int signs, int i) {
    const bool sign = (signs >> (kFlips ? i % 8 : 0) & 1) != 0;
    const int level = kFlips ? (sign ? -entry_level : entry_level) : entry_level + (sign ? -1 : 1);
    return d * Book::kUnit * static_cast<float>(2 * scale + 1) * static_cast<float>(level);
  }
};

template <class E>
concept VectorEncoding = requires {
  typename E::Codebook;
};

/// A block with each field in a whole number of bytes. Entries beyond an encoding's are zero.
struct VectorParts {
  Half d{};
  std::array<uint8_t, 16> scale{};
  std::array<uint8_t, 32> signs{};  ///< With the bit that `kEvenFlip` implies.
  std::array<uint16_t, 64> index{};
};

/// `width` bits of a block's `fields` from bit `first` on, all within one 32-bit word.
struct BitField {
  int first = 0;
  int width = 0;

  template <size_t N>
  constexpr uint32_t read(const std::array<uint32_t, N>& words) const {
    return words[first / 32] >> first % 32 & mask();
  }

  /// ORs in as many bits of `value` as fit.
  template <size_t N>
  constexpr void write(std::array<uint32_t, N>& words, uint32_t value) const {
    words[first / 32] |= (value & mask()) << first % 32;
  }

  constexpr uint32_t mask() const { return (1U << width) - 1; }
};

/// Gives the format F its `split` and `join`. F's block is `d`, if that has a place of its own, and
/// then `fields`. F has a function for each kind of field, from a field's number to its `BitField`:
/// `index_low` and `index_high`, `signs` and `scale`; and without a place for `d`, `d_nibble`.
template <class F>
struct VectorBlocks {  // NOLINT(bugprone-crtp-constructor-accessibility): all is static.
  static constexpr int kValues = 256;

  static constexpr BitField index_high(int /*vector*/) { return {}; }

  static constexpr auto words_of(const auto& block) {
    return std::bit_cast<std::array<uint32_t, sizeof(block.fields) / 4>>(block.fields);
  }

  static constexpr Half d_of(const auto& block) {
    if constexpr (requires { block.d; }) {
      return block.d;
    } else {
      uint32_t bits = 0;
      for (int i = 0; i < 4; ++i) bits |= F::d_nibble(i).read(words_of(block)) << 4 * i;
      return {static_cast<uint16_t>(bits)};
    }
  }

  template <size_t N>
  static constexpr auto block_of(Half d, std::array<uint32_t, N> words) {
    typename F::Block block{};
    if constexpr (requires { block.d; }) {
      block.d = d;
    } else {
      for (int i = 0; i < 4; ++i) F::d_nibble(i).write(words, d.bits >> 4 * i);
    }
    block.fields = std::bit_cast<Bytes<4 * N>>(words);
    return block;
  }

  static constexpr VectorParts split(const auto& block) {
    using E = typename F::Encoding;
    const auto words = words_of(block);
    VectorParts parts{.d = d_of(block)};
    for (int g = 0; g < kValues / E::kGroupValues; ++g) parts.scale[g] = F::scale(g).read(words);
    for (int s = 0; s < kValues / E::kSignValues; ++s) {
      const auto signs = static_cast<int>(F::signs(s).read(words));
      parts.signs[s] = E::kSigns == Signs::kEvenFlip ? signs | parity(signs) << 7 : signs;
    }
    for (int v = 0; v < kValues / E::kVectorValues; ++v) {
      parts.index[v] = F::index_low(v).read(words) | F::index_high(v).read(words) << 8;
    }
    return parts;
  }

  static constexpr auto join(const VectorParts& parts) {
    using E = typename F::Encoding;
    auto words = words_of(typename F::Block{});
    for (int g = 0; g < kValues / E::kGroupValues; ++g) F::scale(g).write(words, parts.scale[g]);
    for (int s = 0; s < kValues / E::kSignValues; ++s) F::signs(s).write(words, parts.signs[s]);
    for (int v = 0; v < kValues / E::kVectorValues; ++v) {
      F::index_low(v).write(words, parts.index[v]);
      F::index_high(v).write(words, parts.index[v] >> 8);
    }
    return block_of(parts.d, words);
  }
};

}  // namespace qmill
