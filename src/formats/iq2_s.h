// IQ2_S: 256 values in vectors of 8, from a codebook of 1024, and groups of 16.
//
//   0   2                         34          66         74                 82
//   | d | bits 0-7 of the indices | sign bits | bits 8-9 | 16 x 4-bit scale |
#pragma once

#include <string_view>

#include "formats/codebooks/iq2.h"
#include "formats/vectors.h"
#include "qmill/weight.h"

namespace qmill::format {

struct IQ2_S : VectorBlocks<IQ2_S> {
  static constexpr Format kFormat = Format::kIQ2_S;
  static constexpr std::string_view kName = "IQ2_S";
  using Encoding = Vectors<codebook::IQ2_S, 16, Signs::kFlip>;

  struct Block {
    Half d;
    Bytes<80> fields;
  };
  static_assert(sizeof(Block) == 82);

  static constexpr BitField index_low(int v) { return {8 * v, 8}; }
  static constexpr BitField signs(int s) { return {256 + 8 * s, 8}; }
  static constexpr BitField index_high(int v) { return {512 + 2 * v, 2}; }
  static constexpr BitField scale(int g) { return {576 + 4 * g, 4}; }
};

}  // namespace qmill::format
