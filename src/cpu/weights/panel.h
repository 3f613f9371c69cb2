// The CPU's layout of a weight: panels of 16 rows, the last one filled up with zeros. A panel is a
// series of `PanelBlock`s, each of which interleaves one block of every row. A row then has a
// vector lane to itself, so a product reads memory in order and never sums across lanes.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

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

/// One block of each of a panel's rows, for an encoding with blocks of N values.
template <class Encoding, int N>
struct PanelBlock;

template <class T>
struct PanelBlock<Dense<T>, 1> {
  PerRow<T> values;
};

template <int Bits, Scaling S, int N>
struct PanelBlock<Linear<Bits, S>, N> {
  using Words = CodeWords<Bits>;
  static constexpr int kRuns = N / 32;
  static constexpr int kGroups = N / group_values(S);
  static constexpr bool kCentered = S == Scaling::kBlock || S == Scaling::kScale16;
  using Groups = std::array<PerRow<uint8_t>, S == Scaling::kScaleMin32 ? 2 * kGroups : kGroups>;
  struct None {};

  /// `d`, and then `m` if the codes are not centered.
  std::array<PerRow<Half>, kCentered ? 1 : 2> halves;
  /// The groups' scales, and then their mins. Those of four bits share a byte: min << 4 | scale.
  [[no_unique_address]] std::conditional_t<kGroups == 1, None, Groups> groups;
  std::array<std::array<PerRow<uint32_t>, Bits>, kRuns> words;

  void set(int row, const Parts<N>& parts) {
    halves[0][row] = parts.d;
    if constexpr (!kCentered) halves[1][row] = parts.m;
    if constexpr (kGroups > 1) {
      for (int g = 0; g < kGroups; ++g) {
        groups[g][row] = static_cast<uint8_t>(parts.scale[g]);
        if constexpr (S == Scaling::kScaleMin16) groups[g][row] |= parts.min[g] << 4;
        if constexpr (S == Scaling::kScaleMin32) groups[kGroups + g][row] = parts.min[g];
      }
    }
    const auto quads = std::bit_cast<std::array<uint32_t, N / 4>>(parts.code);
    for (int run = 0; run < kRuns; ++run) {
      std::array<uint32_t, Bits> packed{};
      for (int q = 0; q < 8; ++q) {
        const uint32_t codes = quads[8 * run + q] ^ Words::kFlip;
        packed[Words::low_word(q)] |= (codes & Words::kLowMask) << Words::low_shift(q);
        if constexpr (Words::kHighBits > 0) {
          packed[Words::high_word(q)] |= std::rotl(codes & Words::kHighMask, Words::high_shift(q));
        }
      }
      for (int w = 0; w < Bits; ++w) words[run][w][row] = packed[w];
    }
  }

  Parts<N> get(int row) const {
    Parts<N> parts{.d = halves[0][row]};
    if constexpr (!kCentered) parts.m = halves[1][row];
    if constexpr (kGroups > 1) {
      for (int g = 0; g < kGroups; ++g) {
        const uint8_t byte = groups[g][row];
        parts.scale[g] = static_cast<int8_t>(S == Scaling::kScaleMin16 ? byte & 15 : byte);
        if constexpr (S == Scaling::kScaleMin16) parts.min[g] = byte >> 4;
        if constexpr (S == Scaling::kScaleMin32) parts.min[g] = groups[kGroups + g][row];
      }
    }
    std::array<uint32_t, N / 4> quads;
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
    return parts;
  }
};

template <class F>
using PanelBlockOf = PanelBlock<typename F::Encoding, F::kValues>;

}  // namespace qmill::cpu
