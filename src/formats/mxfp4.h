// MXFP4: 32 values, each 2^(e - 127) times a float of four bits. No e stands for NaN.
//
//   0   1                                                    17
//   | e | low nibbles: codes 0-15; high nibbles: codes 16-31 |
#pragma once

#include <string_view>

#include "formats/bit_planes.h"
#include "formats/parts.h"
#include "qmill/weight.h"

namespace qmill::format {

struct MXFP4 {
  /// Twice the values of a sign, two bits of exponent and one of fraction.
  struct Table {
    static constexpr std::array<int8_t, 16> kLevels = {0, 1,  2,  3,  4,  6,  8,  12,
                                                       0, -1, -2, -3, -4, -6, -8, -12};
  };

  static constexpr Format kFormat = Format::kMXFP4;
  static constexpr std::string_view kName = "MXFP4";
  static constexpr int kValues = 32;
  using Encoding = Mapped<Table, Scaling::kExponent>;

  struct Block {
    uint8_t e;
    Bytes<16> codes;
  };
  static_assert(sizeof(Block) == 17);

  using Codes = Planes<4, 16>;

  static constexpr Parts<kValues> split(const Block& block) {
    Parts<kValues> parts{.scale = {static_cast<int8_t>(block.e - 128)}};
    Codes::read(block.codes, parts.code);
    return parts;
  }

  static constexpr Block join(const Parts<kValues>& parts) {
    return {static_cast<uint8_t>(parts.scale[0] + 128), Codes::write(parts.code)};
  }
};

}  // namespace qmill::format
