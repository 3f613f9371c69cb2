// The levels of IQ4_NL and IQ4_XS.
// They are part of the formats. They come from ggml, by way of the `gguf` package (MIT).
#pragma once

#include <array>
#include <cstdint>

namespace qmill::codebook {

struct IQ4 {
  static constexpr std::array<int8_t, 16> kLevels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                     1,    13,   25,  38,  53,  69,  89,  113};
};

}  // namespace qmill::codebook
