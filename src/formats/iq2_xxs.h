// IQ2_XXS: 256 values in vectors of 8, from a codebook of 256. After d, each group of 32 has
//
//   bit 0               32                   60      64
//   | 4 x 8-bit index   | 4 x 7 sign bits    | scale |
#pragma once

#include <string_view>

#include "formats/codebooks/iq2.h"
#include "formats/vectors.h"
#include "qmill/weight.h"

namespace qmill::format {

struct IQ2_XXS : VectorBlocks<IQ2_XXS> {
  static constexpr Format kFormat = Format::kIQ2_XXS;
  static constexpr std::string_view kName = "IQ2_XXS";
  using Encoding = Vectors<codebook::IQ2_XXS, 32, Signs::kEvenFlip>;

  struct Block {
    Half d;
    Bytes<64> fields;
  };
  static_assert(sizeof(Block) == 66);

  static constexpr BitField index_low(int v) { return {64 * (v / 4) + 8 * (v % 4), 8}; }
  static constexpr BitField signs(int s) { return {64 * (s / 4) + 32 + 7 * (s % 4), 7}; }
  static constexpr BitField scale(int g) { return {64 * g + 60, 4}; }
};

}  // namespace qmill::format
