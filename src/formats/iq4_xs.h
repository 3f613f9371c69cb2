// IQ4_XS: 256 values in groups of 32, each d * scale times the level that its code picks.
//
//   0   2                          4          8                        136
//   | d | bits 4-5 of (scale + 32) | bits 0-3 | codes, in planes of 16 |
#pragma once

#include <string_view>

#include "formats/bit_planes.h"
#include "formats/codebooks/iq4.h"
#include "formats/parts.h"
#include "qmill/weight.h"

namespace qmill::format {

struct IQ4_XS {
  static constexpr Format kFormat = Format::kIQ4_XS;
  static constexpr std::string_view kName = "IQ4_XS";
  static constexpr int kValues = 256;
  using Encoding = Mapped<codebook::IQ4, Scaling::kScale32>;

  struct Block {
    Half d;
    Bytes<2> scales_high;
    Bytes<4> scales_low;
    Bytes<128> codes;
  };
  static_assert(sizeof(Block) == 136);

  using Codes = Planes<4, 16>;
  using ScalesLow = Planes<4, 1>;
  using ScalesHigh = Planes<2, 1, 4>;

  static constexpr Parts<kValues> split(const Block& block) {
    Parts<kValues> parts{.d = block.d};
    Bytes<8> scales{};
    ScalesLow::read(block.scales_low, scales);
    ScalesHigh::read(block.scales_high, scales);
    for (int g = 0; g < 8; ++g) parts.scale[g] = static_cast<int8_t>(scales[g] - 32);
    Codes::read(block.codes, parts.code);
    return parts;
  }

  static constexpr Block join(const Parts<kValues>& parts) {
    Bytes<8> scales{};
    for (int g = 0; g < 8; ++g) scales[g] = static_cast<uint8_t>(parts.scale[g] + 32);
    return {parts.d, ScalesHigh::write(scales), ScalesLow::write(scales), Codes::write(parts.code)};
  }
};

}  // namespace qmill::format
