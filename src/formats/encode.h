// Rounds 32 values to the nearest codes of a block, step for step as the `gguf` package does, so
// that the bytes are the same.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "formats/decode.h"
#include "formats/parts.h"

namespace qmill {

/// The formats with one scale to a block, which need no search for their scales.
template <class F>
concept EncodableFormat = ScaledBy<typename F::Encoding, Scaling::kBlock, Scaling::kBlockOffset> &&
    !MappedEncoding<typename F::Encoding>;

/// `values` are finite. The result's `d` or `m` is infinite if they are too large for the format.
/// Compile without floating-point contraction, which would round differently.
template <class E>
Parts<32> encode(const std::array<float, 32>& values) {
  constexpr int kMid = 1 << (E::kBits - 1);
  constexpr int kMax = 2 * kMid - 1;
  constexpr bool kOffset = E::kScaling == Scaling::kBlockOffset;

  float d = 0;
  float min = 0;
  if constexpr (kOffset) {
    min = *std::ranges::min_element(values);
    d = (*std::ranges::max_element(values) - min) / kMax;
  } else {
    const float peak = *std::ranges::max_element(values, {}, [](float x) { return std::abs(x); });
    d = E::kBits == 8 ? std::abs(peak) / 127 : peak / -kMid;
  }
  Parts<32> parts{.d = Half::from_float(d), .m = Half::from_float(min)};
  if (std::isinf(d)) return parts;
  const float inverse = d == 0 ? 0 : 1 / d;
  if (std::isinf(inverse)) {  // `d` is stored as 0, and `gguf` stores bytes of 0 after it.
    parts.code.fill(E::kBits == 8 ? kMid : 0);
    return parts;
  }

  for (int i = 0; i < 32; ++i) {
    const float scaled = (values[i] - min) * inverse;
    int code = 0;
    if constexpr (E::kBits == 8) {
      const int whole = static_cast<int>(scaled);  // Halves go away from zero.
      code = kMid + whole + static_cast<int>(2 * (scaled - static_cast<float>(whole)));
    } else {
      code = static_cast<int>(scaled + (kOffset ? 0.5F : kMid + 0.5F));
    }
    parts.code[i] = static_cast<uint8_t>(std::min(code, kMax));
  }
  return parts;
}

}  // namespace qmill
