// IQ2_XS: 256 values in vectors of 8, from a codebook of 512, and groups of 16.
//
//   0   2                                 66                 74
//   | d | 32 x (9-bit index, 7 sign bits) | 16 x 4-bit scale |
#pragma once

#include <string_view>

#include "formats/codebooks/iq2.h"
#include "formats/vectors.h"
#include "qmill/weight.h"

namespace qmill::format {

struct IQ2_XS : VectorBlocks<IQ2_XS> {
  static constexpr Format kFormat = Format::kIQ2_XS;
  static constexpr std::string_view kName = "IQ2_XS";
  using Encoding = Vectors<codebook::IQ2_XS, 16, Signs::kEvenFlip>;

  struct Block {
    Half d;
    Bytes<72> fields;
  };
  static_assert(sizeof(Block) == 74);

  static constexpr BitField index_low(int v) { return {16 * v, 8}; }
  static constexpr BitField index_high(int v) { return {16 * v + 8, 1}; }
  static constexpr BitField signs(int s) { return {16 * s + 9, 7}; }
  static constexpr BitField scale(int g) { return {512 + 4 * g, 4}; }
};

}  // namespace qmill::format
