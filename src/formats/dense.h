// F32, F16 and BF16: a block is one value, stored as it is.
//
//   F32   | sign | 8 bits of exponent | 23 of fraction |
//   F16   | sign | 5 bits of exponent | 10 of fraction |
//   BF16  | sign | 8 bits of exponent |  7 of fraction |
#pragma once

#include <string_view>

#include "formats/parts.h"
#include "qmill/weight.h"

namespace qmill::format {

template <Format Id, class T, size_t BlockBytes>
struct DenseFormat {
  static constexpr Format kFormat = Id;
  static constexpr int kValues = 1;
  using Encoding = Dense<T>;
  using Block = T;
  static_assert(sizeof(Block) == BlockBytes);
};

struct F32 : DenseFormat<Format::kF32, float, 4> {
  static constexpr std::string_view kName = "F32";
};

struct F16 : DenseFormat<Format::kF16, Half, 2> {
  static constexpr std::string_view kName = "F16";
};

struct BF16 : DenseFormat<Format::kBF16, BFloat16, 2> {
  static constexpr std::string_view kName = "BF16";
};

}  // namespace qmill::format
