// Q1_0: 128 values, each d if its bit is set and otherwise -d.
//
//   0   2                    18
//   | d | the bits, in order |
#pragma once

#include <string_view>

#include "formats/bit_planes.h"
#include "formats/parts.h"
#include "qmill/weight.h"

namespace qmill::format {

struct Q1_0 {
  static constexpr Format kFormat = Format::kQ1_0;
  static constexpr std::string_view kName = "Q1_0";
  static constexpr int kValues = 128;
  using Encoding = Narrow<1, kValues>;

  struct Block {
    Half d;
    Bytes<16> codes;
  };
  static_assert(sizeof(Block) == 18);

  using Codes = BitSeries<0>;

  static constexpr Parts<kValues> split(const Block& block) {
    Parts<kValues> parts{.d = block.d};
    Codes::read(block.codes, parts.code);
    return parts;
  }

  static constexpr Block join(const Parts<kValues>& parts) {
    return {parts.d, Codes::write(parts.code)};
  }
};

}  // namespace qmill::format
