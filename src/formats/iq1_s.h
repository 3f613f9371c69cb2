// IQ1_S: 256 values in vectors of 8, from a codebook of 2048, and groups of 32.
//
//   0   2                         34                                           50
//   | d | bits 0-7 of the indices | 8 x (4 x bits 8-10, 3-bit scale, sign bit) |
#pragma once

#include <string_view>

#include "formats/codebooks/iq1.h"
#include "formats/vectors.h"
#include "qmill/weight.h"

namespace qmill::format {

struct IQ1_S : VectorBlocks<IQ1_S> {
  static constexpr Format kFormat = Format::kIQ1_S;
  static constexpr std::string_view kName = "IQ1_S";
  using Encoding = Vectors<codebook::IQ1, 32, Signs::kShift32>;

  struct Block {
    Half d;
    Bytes<48> fields;
  };
  static_assert(sizeof(Block) == 50);

  static constexpr BitField index_low(int v) { return {8 * v, 8}; }
  static constexpr BitField index_high(int v) { return {256 + 16 * (v / 4) + 3 * (v % 4), 3}; }
  static constexpr BitField scale(int g) { return {256 + 16 * g + 12, 3}; }
  static constexpr BitField signs(int s) { return {256 + 16 * s + 15, 1}; }
};

}  // namespace qmill::format
