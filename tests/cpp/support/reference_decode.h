// GGUF's formats read bit by bit, sharing nothing with the library's decoders.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "qmill/weight.h"

namespace qmill::test {

struct DecodedWeights {
  std::vector<double> values;  ///< Exact.
  /// |product| + |offset|, where a value is their sum: what rounding errors are relative to.
  std::vector<double> magnitudes;
};

DecodedWeights reference_decode(Format format, std::span<const std::byte> blocks);

}  // namespace qmill::test
