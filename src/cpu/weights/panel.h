// The CPU's layout of a weight: panels of 16 rows, the last one filled up with zeros. A panel is a
// series of `PanelBlock`s, each of which interleaves one block of every row. A row then has a
// vector lane to itself, so a product reads memory in order and never sums across lanes. Any outer
// scales follow the blocks, interleaved likewise.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "formats/decode.h"
#include "formats/parts.h"

namespace qmill::cpu {

inline constexpr int kPanelRows = 16;

template <class T>
using PerRow = std::array<T, kPanelRows>;

/// Where a row keeps 32 codes of `Bits` bits: in `Bits` words of four bytes. Byte b of a word only
/// holds bits of the codes 4 * quad + b, so shifts and masks give four whole codes at a time.
template <int Bits>
struct CodeWords {
  static constexpr int kLowBits = std::bit_floor(unsigned{Bits});
  static constexpr int kHighBits = Bits - kLowBits;
  static constexpr uint32_t kLowMask = ((1U << kLowBits) - 1) * 0x01010101;
  static constexpr uint32_t kHighMask = (((1U << kHighBits) - 1) << kLowBits) * 0x01010101;
  /// Codes of 8 bits are stored as signed bytes.
  static constexpr uint32_t kFlip = Bits == 8 ? 0x80808080 : 0;

  static constexpr int low_word(int quad) { return quad * kLowBits / 8; }
  static constexpr int low_shift(int quad) { return quad * kLowBits % 8; }
  static constexpr int high_word(int quad) { return kLowBits + quad * kHighBits / 8; }
  /// How far the high bits lie to the left of their place in the codes. May be negative.
  static constexpr int high_shift(int quad) { return quad * kHighBits % 8 - kLowBits; }
};

/// One block of each of a panel's rows. `set` and `get` take and give the format's own block.
template <class F>
struct PanelBlock {
  PerRow<typename F::Block> values;

  void set(int row, const typename F::Block& block) { values[row] = block; }
  typename F::Block get(int row) const { return values[row]; }
};

/// `Count` fields of each row, which take no room if there are none.
template <class T, int Count>
struct RowFields : std::array<PerRow<T>, Count> {};

template <class T>
struct RowFields<T, 0> {};

template <ScalarFormat F>
struct PanelBlock<F> {
  static constexpr int kBits = F::Encoding::kBits;
  static constexpr Scaling kScaling = F::Encoding::kScaling;
  static constexpr int kRuns = F::kValues / 32;
  static constexpr int kGroups = F::kValues / F::Encoding::kGroupValues;
  static constexpr bool kHasOffset = kScaling == Scaling::kBlockOffset ||
                                     kScaling == Scaling::kScaleMin16 ||
                                     kScaling == Scaling::kScaleMin32;
  static constexpr int kHalves =
      kHasOffset                                                             ? 2
      : ScaledBy<typename F::Encoding, Scaling::kExponent, Scaling::kFloat8> ? 0
                                                                             : 1;
  static constexpr int kBytes = [] {
    if (ScaledBy<typename F::Encoding, Scaling::kBlock, Scaling::kBlockOffset, Scaling::kLongBlock>)
      return 0;
    if (kScaling == Scaling::kBlockZero) return kBits / 4;
    return kScaling == Scaling::kScaleMin32 ? 2 * kGroups : kGroups;
  }();
  using Words = CodeWords<kBits>;

  /// `d`, and then `m`.
  [[no_unique_address]] RowFields<Half, kHalves> halves;
  /// The groups' scales, and then their mins. Those of four bits share a byte: min << 4 | scale.
  /// Or the zero point, low byte first.
  [[no_unique_address]] RowFields<uint8_t, kBytes> bytes;
  std::array<std::array<PerRow<uint32_t>, kBits>, kRuns> words;

  void set(int row, const typename F::Block& block) {
    const Parts<F::kValues> parts = F::split(block);
    if constexpr (kHalves > 0) halves[0][row] = parts.d;
    if constexpr (kHasOffset) halves[1][row] = parts.m;
    if constexpr (kScaling == Scaling::kBlockZero) {
      for (int i = 0; i < kBytes; ++i) bytes[i][row] = static_cast<uint8_t>(parts.min[0] >> 8 * i);
    } else if constexpr (kBytes > 0) {
      for (int g = 0; g < kGroups; ++g) {
        bytes[g][row] = static_cast<uint8_t>(parts.scale[g]);
        if constexpr (kScaling == Scaling::kScaleMin16) bytes[g][row] |= parts.min[g] << 4;
        if constexpr (kScaling == Scaling::kScaleMin32) bytes[kGroups + g][row] = parts.min[g];
      }
    }
    const auto quads = std::bit_cast<std::array<uint32_t, 8 * kRuns>>(parts.code);
    for (int run = 0; run < kRuns; ++run) {
      std::array<uint32_t, kBits> packed{};
      for (int q = 0; q < 8; ++q) {
        const uint32_t codes = quads[8 * run + q] ^ Words::kFlip;
        packed[Words::low_word(q)] |= (codes & Words::kLowMask) << Words::low_shift(q);
        if constexpr (Words::kHighBits > 0) {
          packed[Words::high_word(q)] |= std::rotl(codes & Words::kHighMask, Words::high_shift(q));
        }
      }
      for (int w = 0; w < kBits; ++w) words[run][w][row] = packed[w];
    }
  }

  typename F::Block get(int row) const {
    Parts<F::kValues> parts;
    if constexpr (kHalves > 0) parts.d = halves[0][row];
    if constexpr (kHasOffset) parts.m = halves[1][row];
    if constexpr (kScaling == Scaling::kBlockZero) {
      for (int i = 0; i < kBytes; ++i) parts.min[0] |= bytes[i][row] << 8 * i;
    } else if constexpr (kBytes > 0) {
      for (int g = 0; g < kGroups; ++g) {
        const uint8_t byte = bytes[g][row];
        parts.scale[g] = static_cast<int8_t>(kScaling == Scaling::kScaleMin16 ? byte & 15 : byte);
        if constexpr (kScaling == Scaling::kScaleMin16) parts.min[g] = byte >> 4;
        if constexpr (kScaling == Scaling::kScaleMin32) parts.min[g] = bytes[kGroups + g][row];
      }
    }
    std::array<uint32_t, 8 * kRuns> quads;
    for (int run = 0; run < kRuns; ++run) {
      for (int q = 0; q < 8; ++q) {
        const uint32_t low = words[run][Words::low_word(q)][row];
        uint32_t codes = (low >> Words::low_shift(q)) & Words::kLowMask;
        if constexpr (Words::kHighBits > 0) {
          const uint32_t high = words[run][Words::high_word(q)][row];
          codes |= std::rotr(high, Words::high_shift(q)) & Words::kHighMask;
        }
        quads[8 * run + q] = codes ^ Words::kFlip;
      }
    }
    parts.code = std::bit_cast<decltype(parts.code)>(quads);
    return F::join(parts);
  }
};

/// The blocks' words as they are: kernels read them by the format's `BitField`s.
template <VectorFormat F>
struct PanelBlock<F> {
  static constexpr size_t kWords = sizeof(F::Block::fields) / 4;

  PerRow<Half> d;
  std::array<PerRow<uint32_t>, kWords> words;

  void set(int row, const typename F::Block& block) {
    d[row] = F::d_of(block);
    const auto own = F::words_of(block);
    for (size_t w = 0; w < kWords; ++w) words[w][row] = own[w];
  }

  typename F::Block get(int row) const {
    std::array<uint32_t, kWords> own;
    for (size_t w = 0; w < kWords; ++w) own[w] = words[w][row];
    return F::block_of(d[row], own);
  }
};

}  // namespace qmill::cpu
