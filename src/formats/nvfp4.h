// NVFP4: 64 values in groups of 16, each its group's scale times a float of four bits. Its row has
// an outer scale. As in ggml, a group's scale is an E4M3 whose sign is ignored, and 0x7F is zero.
//
//   0        4                                                                        36
//   | scales | for each group, 8 bytes. Low nibbles: codes 0-7; high nibbles: codes 8-15 |
#pragma once

#include <string_view>

#include "formats/bit_planes.h"
#include "formats/mxfp4.h"
#include "formats/parts.h"
#include "qmill/weight.h"

namespace qmill::format {

struct NVFP4 {
  static constexpr Format kFormat = Format::kNVFP4;
  static constexpr std::string_view kName = "NVFP4";
  static constexpr int kValues = 64;
  using Encoding = Mapped<MXFP4::Table, Scaling::kFloat8>;

  struct Block {
    Bytes<4> scales;
    Bytes<32> codes;
  };
  static_assert(sizeof(Block) == 36);

  using Codes = Planes<4, 8>;

  static constexpr Parts<kValues> split(const Block& block) {
    Parts<kValues> parts;
    for (int g = 0; g < 4; ++g)
      parts.scale[g] = static_cast<int8_t>(block.scales[g] == Float8::kNan ? 0 : block.scales[g]);
    Codes::read(block.codes, parts.code);
    return parts;
  }

  static constexpr Block join(const Parts<kValues>& parts) {
    return {std::bit_cast<Bytes<4>>(parts.scale), Codes::write(parts.code)};
  }
};

}  // namespace qmill::format
