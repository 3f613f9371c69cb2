// TQ1_0: 256 values, each d * (code - 1). A byte is a fraction in base three, rounded up to 256ths,
// whose digits are codes. Each run of bytes gives all its first digits, then the second, and so on.
//
//   0                   32                  48                 52  54
//   | 32 x five digits  | 16 x five digits  | 4 x four digits  | d |
//
// Several bytes may have the same digits. `join` gives the one that ggml's quantizer writes.
#pragma once

#include <array>
#include <string_view>

#include "formats/bit_planes.h"
#include "formats/parts.h"
#include "qmill/weight.h"

namespace qmill::format {

struct TQ1_0 {
  static constexpr Format kFormat = Format::kTQ1_0;
  static constexpr std::string_view kName = "TQ1_0";
  static constexpr int kValues = 256;
  using Encoding = Narrow<2, kValues>;

  struct Block {
    Bytes<52> codes;
    Half d;
  };
  static_assert(sizeof(Block) == 54);

  struct Run {
    int first_byte;
    int bytes;
    int digits;

    constexpr int value(int byte, int digit) const { return 5 * first_byte + digit * bytes + byte; }
  };
  static constexpr std::array<Run, 3> kRuns = {{{0, 32, 5}, {32, 16, 5}, {48, 4, 4}}};

  static constexpr Parts<kValues> split(const Block& block) {
    Parts<kValues> parts{.d = block.d};
    for (const Run run : kRuns) {
      for (int i = 0; i < run.bytes; ++i) {
        int fraction = block.codes[run.first_byte + i];
        for (int digit = 0; digit < run.digits; ++digit) {
          parts.code[run.value(i, digit)] = static_cast<uint8_t>(3 * fraction / 256);
          fraction = 3 * fraction % 256;
        }
      }
    }
    return parts;
  }

  static constexpr Block join(const Parts<kValues>& parts) {
    Block block{{}, parts.d};
    for (const Run run : kRuns) {
      for (int i = 0; i < run.bytes; ++i) {
        int number = 0;
        for (int digit = 0; digit < 5; ++digit)
          number = 3 * number + (digit < run.digits ? parts.code[run.value(i, digit)] : 0);
        block.codes[run.first_byte + i] = static_cast<uint8_t>((256 * number + 242) / 243);
      }
    }
    return block;
  }
};

}  // namespace qmill::format
