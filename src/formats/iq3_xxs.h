// IQ3_XXS: 256 values in vectors of 4, from a codebook of 256, and groups of 32.
//
//   0   2                  66                                   98
//   | d | 64 x 8-bit index | 8 x (4 x 7 sign bits, 4-bit scale) |
#pragma once

#include <string_view>

#include "formats/codebooks/iq3.h"
#include "formats/vectors.h"
#include "qmill/weight.h"

namespace qmill::format {

struct IQ3_XXS : VectorBlocks<IQ3_XXS> {
  static constexpr Format kFormat = Format::kIQ3_XXS;
  static constexpr std::string_view kName = "IQ3_XXS";
  using Encoding = Vectors<codebook::IQ3_XXS, 32, Signs::kEvenFlip>;

  struct Block {
    Half d;
    Bytes<96> fields;
  };
  static_assert(sizeof(Block) == 98);

  static constexpr BitField index_low(int v) { return {8 * v, 8}; }
  static constexpr BitField signs(int s) { return {512 + 32 * (s / 4) + 7 * (s % 4), 7}; }
  static constexpr BitField scale(int g) { return {512 + 32 * g + 28, 4}; }
};

}  // namespace qmill::format
