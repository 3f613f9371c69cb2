// Q2_K: 256 values in groups of 16, each d * scale * code - m * min.
//
//   0                         16                       80  82  84
//   | 16 x (min << 4 | scale) | codes, in planes of 32 | d | m |
#pragma once

#include <string_view>

#include "formats/bit_planes.h"
#include "formats/parts.h"
#include "qmill/weight.h"

namespace qmill::format {

struct Q2_K {
  static constexpr Format kFormat = Format::kQ2_K;
  static constexpr std::string_view kName = "Q2_K";
  static constexpr int kValues = 256;
  using Encoding = Linear<2, Scaling::kScaleMin16>;

  struct Block {
    Bytes<16> scales;
    Bytes<64> codes;
    Half d;
    Half m;
  };
  static_assert(sizeof(Block) == 84);

  using Codes = Planes<2, 32>;

  static constexpr Parts<kValues> split(const Block& block) {
    Parts<kValues> parts{.d = block.d, .m = block.m};
    for (int g = 0; g < 16; ++g) {
      parts.scale[g] = static_cast<int8_t>(block.scales[g] & 15);
      parts.min[g] = block.scales[g] >> 4;
    }
    Codes::read(block.codes, parts.code);
    return parts;
  }

  static constexpr Block join(const Parts<kValues>& parts) {
    Bytes<16> scales{};
    for (int g = 0; g < 16; ++g)
      scales[g] = static_cast<uint8_t>(parts.scale[g] | parts.min[g] << 4);
    return {scales, Codes::write(parts.code), parts.d, parts.m};
  }
};

}  // namespace qmill::format
