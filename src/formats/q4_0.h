// Q4_0: 32 values, each d * (code - 8).
//
//   0   2                                                    18
//   | d | low nibbles: codes 0-15; high nibbles: codes 16-31 |
#pragma once

#include <string_view>

#include "formats/bit_planes.h"
#include "formats/parts.h"
#include "qmill/weight.h"

namespace qmill::format {

struct Q4_0 {
  static constexpr Format kFormat = Format::kQ4_0;
  static constexpr std::string_view kName = "Q4_0";
  static constexpr int kValues = 32;
  using Encoding = Linear<4, Scaling::kBlock>;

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
