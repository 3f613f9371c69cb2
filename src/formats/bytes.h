// FP8 and int8: a block is one value. Its outer scale is its row's, or that of 128 columns of its
// row.
#pragma once

#include <string_view>

#include "formats/parts.h"
#include "qmill/weight.h"

namespace qmill::format {

template <Format Id, class T, int ScaleCols>
struct ByteFormat {
  static constexpr Format kFormat = Id;
  static constexpr int kValues = 1;
  using Encoding = ByteCodes<T, ScaleCols>;
  using Block = T;
  static_assert(sizeof(Block) == 1);
};

struct F8_E4M3 : ByteFormat<Format::kF8_E4M3, Float8, kWholeRow> {
  static constexpr std::string_view kName = "F8_E4M3";
};

struct F8_E4M3_128 : ByteFormat<Format::kF8_E4M3_128, Float8, 128> {
  static constexpr std::string_view kName = "F8_E4M3_128";
};

struct I8 : ByteFormat<Format::kI8, Int8, kWholeRow> {
  static constexpr std::string_view kName = "I8";
};

}  // namespace qmill::format
