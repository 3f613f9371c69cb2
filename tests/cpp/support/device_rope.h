#pragma once

#include <vector>

#include "qmill/rope.h"
#include "support/device_tensor.h"

namespace qmill::test {

inline constexpr double kRopeBase = 10000;

/// `Rope::frequencies` for the first `width` channels, without scaling.
inline DeviceTensor device_frequencies(Context& ctx, int width) {
  std::vector<double> words;
  for (const auto [low, high] : rope_frequencies({.width = width, .base = kRopeBase})) {
    words.push_back(static_cast<int32_t>(low));
    words.push_back(static_cast<int32_t>(high));
  }
  return DeviceTensor::of(ctx, DType::kI32, {width / 2, 2}, words);
}

}  // namespace qmill::test
