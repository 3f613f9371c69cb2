// Q4_1: 32 values, each d * code + m.
//
//   0   2   4                                                    20
//   | d | m | low nibbles: codes 0-15; high nibbles: codes 16-31 |
#pragma once

#include <string_view>

#include "formats/bit_planes.h"
#include "formats/parts.h"
#include "qmill/weight.h"

namespace qmill::format {

struct Q4_1 {
  static constexpr Format kFormat = Format::kQ4_1;
  static constexpr std::string_view kName = "Q4_1";
  static constexpr int kValues = 32;
  using Encoding = Linear<4, Scaling::kBlockOffset>;

  struct Block {
    Half d;
    Half m;
    Bytes<16> low;
  };
  static_assert(sizeof(Block) == 20);

  using Low = Planes<4, 16>;

  static constexpr Parts<kValues> split(const Block& block) {
    Parts<kValues> parts{.d = block.d, .m = block.m};
    Low::read(block.low, parts.code);
    return parts;
  }

  static constexpr Block join(const Parts<kValues>& parts) {
    return {parts.d, parts.m, Low::write(parts.code)};
  }
};

}  // namespace qmill::format
