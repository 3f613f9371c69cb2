// Q5_K: 256 values in groups of 32, each d * scale * code - m * min.
//
//   0   2   4                       16                   48                          176
//   | d | m | 6-bit scales and mins | bit 4 of the codes | bits 0-3, in planes of 32 |
#pragma once

#include <string_view>

#include "formats/bit_planes.h"
#include "formats/parts.h"
#include "formats/six_bit_scales.h"
#include "qmill/weight.h"

namespace qmill::format {

struct Q5_K {
  static constexpr Format kFormat = Format::kQ5_K;
  static constexpr std::string_view kName = "Q5_K";
  static constexpr int kValues = 256;
  using Encoding = Linear<5, Scaling::kScaleMin32>;

  struct Block {
    Half d;
    Half m;
    Bytes<12> scales;
    Bytes<32> high;
    Bytes<128> low;
  };
  static_assert(sizeof(Block) == 176);

  using Low = Planes<4, 32>;
  using High = Planes<1, 32, 4>;

  static constexpr Parts<kValues> split(const Block& block) {
    Parts<kValues> parts{.d = block.d, .m = block.m};
    SixBitScales::read(block.scales, parts);
    Low::read(block.low, parts.code);
    High::read(block.high, parts.code);
    return parts;
  }

  static constexpr Block join(const Parts<kValues>& parts) {
    return {parts.d, parts.m, SixBitScales::write(parts), High::write(parts.code),
            Low::write(parts.code)};
  }
};

}  // namespace qmill::format
