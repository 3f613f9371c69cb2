// Q8_0: 32 values, each d * (code - 128).
//
//   0   2                                      34
//   | d | 32 signed bytes, each its code - 128 |
#pragma once

#include <string_view>

#include "formats/bit_planes.h"
#include "formats/parts.h"
#include "qmill/weight.h"

namespace qmill::format {

struct Q8_0 {
  static constexpr Format kFormat = Format::kQ8_0;
  static constexpr std::string_view kName = "Q8_0";
  static constexpr int kValues = 32;
  using Encoding = Linear<8, Scaling::kBlock>;

  struct Block {
    Half d;
    std::array<int8_t, 32> values;
  };
  static_assert(sizeof(Block) == 34);

  static constexpr Parts<kValues> split(const Block& block) {
    Parts<kValues> parts{.d = block.d};
    for (int i = 0; i < kValues; ++i) parts.code[i] = static_cast<uint8_t>(block.values[i] + 128);
    return parts;
  }

  static constexpr Block join(const Parts<kValues>& parts) {
    Block block{parts.d, {}};
    for (int i = 0; i < kValues; ++i) block.values[i] = static_cast<int8_t>(parts.code[i] - 128);
    return block;
  }
};

}  // namespace qmill::format
