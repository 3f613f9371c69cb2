// FP8: a block is one E4M3 value. Its outer scale is its row's, or that of 128 columns of its row.
#pragma once

#include <string_view>

#include "formats/parts.h"
#include "qmill/weight.h"

namespace qmill::format {

template <Format Id, int ScaleCols>
struct Fp8Format {
  static constexpr Format kFormat = Id;
  static constexpr int kValues = 1;
  using Encoding = Fp8<ScaleCols>;
  using Block = Float8;
  static_assert(sizeof(Block) == 1);
};

struct F8_E4M3 : Fp8Format<Format::kF8_E4M3, kWholeRow> {
  static constexpr std::string_view kName = "F8_E4M3";
};

struct F8_E4M3_128 : Fp8Format<Format::kF8_E4M3_128, 128> {
  static constexpr std::string_view kName = "F8_E4M3_128";
};

}  // namespace qmill::format
