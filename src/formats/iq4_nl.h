// IQ4_NL: 32 values, each d times the level that its code picks. The bytes are laid out as Q4_0's.
#pragma once

#include <string_view>

#include "formats/codebooks/iq4.h"
#include "formats/q4_0.h"

namespace qmill::format {

struct IQ4_NL : Q4_0 {
  static constexpr Format kFormat = Format::kIQ4_NL;
  static constexpr std::string_view kName = "IQ4_NL";
  using Encoding = Mapped<codebook::IQ4, Scaling::kBlock>;
};

}  // namespace qmill::format
