// IQ4_NL: 32 values, each d times the level that its code picks.
//
//   0   2                                                    18
//   | d | low nibbles: codes 0-15; high nibbles: codes 16-31 |
#pragma once

#include <string_view>

#include "formats/bit_planes.h"
#include "formats/codebooks/iq4.h"
#include "formats/parts.h"
#include "qmill/weight.h"

namespace qmill::format {

struct IQ4_NL {
  static constexpr Format kFormat = Format::kIQ4_NL;
  static constexpr std::string_view kName = "IQ4_NL";
  static constexpr int kValues = 32;
  using Encoding = Mapped<codebook::IQ4, Scaling::kBlock>;

  struct Block {
    Half d;
    Bytes<16> low;
  };
  static_assert(sizeof(Block) == 18);

  using Low = Planes<4, 16>;

  static constexpr Parts<kValues> split(const Block& block) {
    Parts<kValues> parts{.d = block.d};
    Low::read(block.low, parts.code);
    return parts;
  }

  static constexpr Block join(const Parts<kValues>& parts) {
    return {parts.d, Low::write(parts.code)};
  }
};

}  // namespace qmill::format
