// The eight scales and eight mins of Q4_K and Q5_K, six bits each in twelve bytes. For g in [0, 4):
//
//   bit        7 6                 5 4 3 2 1 0
//   [g]      | scale[g + 4] >> 4 | scale[g]                 |
//   [g + 4]  | min[g + 4] >> 4   | min[g]                   |
//   [g + 8]  | min[g + 4] & 15       | scale[g + 4] & 15    |
#pragma once

#include "formats/bit_planes.h"
#include "formats/parts.h"

namespace qmill {

struct SixBitScales {
  static constexpr void read(const Bytes<12>& bytes, Parts<256>& parts) {
    for (int g = 0; g < 4; ++g) {
      parts.scale[g] = static_cast<int8_t>(bytes[g] & 63);
      parts.min[g] = bytes[g + 4] & 63;
      parts.scale[g + 4] = static_cast<int8_t>((bytes[g + 8] & 15) | (bytes[g] >> 6) << 4);
      parts.min[g + 4] = static_cast<uint8_t>(bytes[g + 8] >> 4 | (bytes[g + 4] >> 6) << 4);
    }
  }

  static constexpr Bytes<12> write(const Parts<256>& parts) {
    Bytes<12> bytes{};
    for (int g = 0; g < 4; ++g) {
      bytes[g] = static_cast<uint8_t>(parts.scale[g] | (parts.scale[g + 4] >> 4) << 6);
      bytes[g + 4] = static_cast<uint8_t>(parts.min[g] | (parts.min[g + 4] >> 4) << 6);
      bytes[g + 8] = static_cast<uint8_t>((parts.scale[g + 4] & 15) | parts.min[g + 4] << 4);
    }
    return bytes;
  }
};

}  // namespace qmill
