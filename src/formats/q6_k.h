// Q6_K: 256 values in groups of 16, each d * scale * (code - 32).
//
//   0                                        128                         192             208 210
//   | bits 0-3 of the codes, in planes of 64 | bits 4-5, in planes of 32 | signed scales | d |
#pragma once

#include <string_view>

#include "formats/bit_planes.h"
#include "formats/parts.h"
#include "qmill/weight.h"

namespace qmill::format {

struct Q6_K {
  static constexpr Format kFormat = Format::kQ6_K;
  static constexpr std::string_view kName = "Q6_K";
  static constexpr int kValues = 256;
  using Encoding = Linear<6, Scaling::kScale16>;

  struct Block {
    Bytes<128> low;
    Bytes<64> high;
    std::array<int8_t, 16> scales;
    Half d;
  };
  static_assert(sizeof(Block) == 210);

  using Low = Planes<4, 64>;
  using High = Planes<2, 32, 4>;

  static constexpr Parts<kValues> split(const Block& block) {
    Parts<kValues> parts{.d = block.d};
    parts.scale = block.scales;
    Low::read(block.low, parts.code);
    High::read(block.high, parts.code);
    return parts;
  }

  static constexpr Block join(const Parts<kValues>& parts) {
    return {Low::write(parts.code), High::write(parts.code), parts.scale, parts.d};
  }
};

}  // namespace qmill::format
