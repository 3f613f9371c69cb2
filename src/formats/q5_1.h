// Q5_1: 32 values, each d * code + m.
//
//   0   2   4                    8                                                    24
//   | d | m | bit 4 of the codes | low nibbles: codes 0-15; high nibbles: codes 16-31 |
#pragma once

#include <string_view>

#include "formats/bit_planes.h"
#include "formats/parts.h"
#include "qmill/weight.h"

namespace qmill::format {

struct Q5_1 {
  static constexpr Format kFormat = Format::kQ5_1;
  static constexpr std::string_view kName = "Q5_1";
  static constexpr int kValues = 32;
  using Encoding = Linear<5, Scaling::kBlockOffset>;

  struct Block {
    Half d;
    Half m;
    Bytes<4> high;
    Bytes<16> low;
  };
  static_assert(sizeof(Block) == 24);

  using Low = Planes<4, 16>;
  using High = BitSeries<4>;

  static constexpr Parts<kValues> split(const Block& block) {
    Parts<kValues> parts{.d = block.d, .m = block.m};
    Low::read(block.low, parts.code);
    High::read(block.high, parts.code);
    return parts;
  }

  static constexpr Block join(const Parts<kValues>& parts) {
    return {parts.d, parts.m, High::write(parts.code), Low::write(parts.code)};
  }
};

}  // namespace qmill::format
