// Q2_0: 64 values, each d * (code - 1).
//
//   0   2                             18
//   | d | codes of two bits, in order |
#pragma once

#include <string_view>

#include "formats/bit_planes.h"
#include "formats/parts.h"
#include "qmill/weight.h"

namespace qmill::format {

struct Q2_0 {
  static constexpr Format kFormat = Format::kQ2_0;
  static constexpr std::string_view kName = "Q2_0";
  static constexpr int kValues = 64;
  using Encoding = Narrow<2, kValues>;

  struct Block {
    Half d;
    Bytes<16> codes;
  };
  static_assert(sizeof(Block) == 18);

  using Codes = Planes<2, 1>;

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
