// Q3_K: 256 values in groups of 16, each d * scale * (code - 4).
//
//   0                    32         96                         104        108 110
//   | bit 2 of the codes | bits 0-1 | bits 0-3 of (scale + 32) | bits 4-5 | d |
#pragma once

#include <string_view>

#include "formats/bit_planes.h"
#include "formats/parts.h"
#include "qmill/weight.h"

namespace qmill::format {

struct Q3_K {
  static constexpr Format kFormat = Format::kQ3_K;
  static constexpr std::string_view kName = "Q3_K";
  static constexpr int kValues = 256;
  using Encoding = Linear<3, Scaling::kScale16>;

  struct Block {
    Bytes<32> high;
    Bytes<64> low;
    Bytes<8> scales_low;
    Bytes<4> scales_high;
    Half d;
  };
  static_assert(sizeof(Block) == 110);

  using Low = Planes<2, 32>;
  using High = Planes<1, 32, 2>;
  using ScalesLow = Planes<4, 8>;
  using ScalesHigh = Planes<2, 4, 4>;

  static constexpr Parts<kValues> split(const Block& block) {
    Parts<kValues> parts{.d = block.d};
    Bytes<16> scales{};
    ScalesLow::read(block.scales_low, scales);
    ScalesHigh::read(block.scales_high, scales);
    for (int g = 0; g < 16; ++g) parts.scale[g] = static_cast<int8_t>(scales[g] - 32);
    Low::read(block.low, parts.code);
    High::read(block.high, parts.code);
    return parts;
  }

  static constexpr Block join(const Parts<kValues>& parts) {
    Bytes<16> scales{};
    for (int g = 0; g < 16; ++g) scales[g] = static_cast<uint8_t>(parts.scale[g] + 32);
    return {High::write(parts.code), Low::write(parts.code), ScalesLow::write(scales),
            ScalesHigh::write(scales), parts.d};
  }
};

}  // namespace qmill::format
