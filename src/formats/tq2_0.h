// TQ2_0: 256 values, each d * (code - 1).
//
//   0                                    64  66
//   | codes of two bits, in planes of 32 | d |
#pragma once

#include <string_view>

#include "formats/bit_planes.h"
#include "formats/parts.h"
#include "qmill/weight.h"

namespace qmill::format {

struct TQ2_0 {
  static constexpr Format kFormat = Format::kTQ2_0;
  static constexpr std::string_view kName = "TQ2_0";
  static constexpr int kValues = 256;
  using Encoding = Narrow<2, kValues>;

  struct Block {
    Bytes<64> codes;
    Half d;
  };
  static_assert(sizeof(Block) == 66);

  using Codes = Planes<2, 32>;

  static constexpr Parts<kValues> split(const Block& block) {
    Parts<kValues> parts{.d = block.d};
    Codes::read(block.codes, parts.code);
    return parts;
  }

  static constexpr Block join(const Parts<kValues>& parts) {
    return {Codes::write(parts.code), parts.d};
  }
};

}  // namespace qmill::format
