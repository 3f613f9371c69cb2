// IQ3_S: 256 values in vectors of 4, from a codebook of 512, and groups of 32.
//
//   0   2                         66      74          106               110
//   | d | bits 0-7 of the indices | bit 8 | sign bits | 8 x 4-bit scale |
#pragma once

#include <string_view>

#include "formats/codebooks/iq3.h"
#include "formats/vectors.h"
#include "qmill/weight.h"

namespace qmill::format {

struct IQ3_S : VectorBlocks<IQ3_S> {
  static constexpr Format kFormat = Format::kIQ3_S;
  static constexpr std::string_view kName = "IQ3_S";
  using Encoding = Vectors<codebook::IQ3_S, 32, Signs::kFlip>;

  struct Block {
    Half d;
    Bytes<108> fields;
  };
  static_assert(sizeof(Block) == 110);

  static constexpr BitField index_low(int v) { return {8 * v, 8}; }
  static constexpr BitField index_high(int v) { return {512 + v, 1}; }
  static constexpr BitField signs(int s) { return {576 + 8 * s, 8}; }
  static constexpr BitField scale(int g) { return {832 + 4 * g, 4}; }
};

}  // namespace qmill::format
