// Q5_0: 32 values, each d * (code - 16).
//
//   0   2                    6                                                    22
//   | d | bit 4 of the codes | low nibbles: codes 0-15; high nibbles: codes 16-31 |
#pragma once

#include <string_view>

#include "formats/bit_planes.h"
#include "formats/parts.h"
#include "qmill/weight.h"

namespace qmill::format {

struct Q5_0 {
  static constexpr Format kFormat = Format::kQ5_0;
  static constexpr std::string_view kName = "Q5_0";
  static constexpr int kValues = 32;
  using Encoding = Linear<5, Scaling::kBlock>;

  struct Block {
    Half d;
    Bytes<4> high;
    Bytes<16> low;
  };
  static_assert(sizeof(Block) == 22);

  using Low = Planes<4, 16>;
  using High = BitSeries<4>;

  static constexpr Parts<kValues> split(const Block& block) {
    Parts<kValues> parts{.d = block.d};
    Low::read(block.low, parts.code);
    High::read(block.high, parts.code);
    return parts;
  }

  static constexpr Block join(const Parts<kValues>& parts) {
    return {parts.d, High::write(parts.code), Low::write(parts.code)};
  }
};

}  // namespace qmill::format
