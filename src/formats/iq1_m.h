// IQ1_M: 256 values in vectors of 8, from a codebook of 2048, and groups of 16.
//
//   0                         32                           48                                   56
//   | bits 0-7 of the indices | 32 x (bits 8-10, sign bit) | 4 x (4 x 3-bit scale, 4 bits of d) |
#pragma once

#include <string_view>

#include "formats/codebooks/iq1.h"
#include "formats/vectors.h"
#include "qmill/weight.h"

namespace qmill::format {

struct IQ1_M : VectorBlocks<IQ1_M> {
  static constexpr Format kFormat = Format::kIQ1_M;
  static constexpr std::string_view kName = "IQ1_M";
  using Encoding = Vectors<codebook::IQ1, 16, Signs::kShift8>;

  struct Block {
    Bytes<56> fields;
  };
  static_assert(sizeof(Block) == 56);

  static constexpr BitField index_low(int v) { return {8 * v, 8}; }
  static constexpr BitField index_high(int v) { return {256 + 4 * v, 3}; }
  static constexpr BitField signs(int s) { return {256 + 4 * s + 3, 1}; }
  static constexpr BitField scale(int g) { return {384 + 16 * (g / 4) + 3 * (g % 4), 3}; }
  static constexpr BitField d_nibble(int i) { return {384 + 16 * i + 12, 4}; }
};

}  // namespace qmill::format
