// The blocks in which back ends see a GPTQ or AWQ weight: `Values` values, each d * (code - zero).
// No file holds these. formats/grouped.h makes them from a layer's tensors.
//
//   0   2      4                      4 + Values
//   | d | zero | a byte for each code |
#pragma once

#include "formats/bit_planes.h"
#include "formats/parts.h"
#include "qmill/weight.h"

namespace qmill::format {

/// An id that no public `Format` has.
constexpr Format zero_point_format(int bits, int values) {
  return static_cast<Format>(-(bits << 8 | values));
}

template <int Bits, int Values>
struct ZeroPoint {
  static constexpr Format kFormat = zero_point_format(Bits, Values);
  static constexpr int kValues = Values;
  using Encoding = Linear<Bits, Scaling::kBlockZero, Values>;

  struct Block {
    Half d;
    uint16_t zero;
    Bytes<Values> codes;
  };
  static_assert(sizeof(Block) == 4 + Values);

  static constexpr Parts<kValues> split(const Block& block) {
    return {.d = block.d, .min = {block.zero}, .code = block.codes};
  }

  static constexpr Block join(const Parts<kValues>& parts) {
    return {parts.d, parts.min[0], parts.code};
  }
};

}  // namespace qmill::format
