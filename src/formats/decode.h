// The exact value of a weight, on the host and on a GPU. Every product below fits fp32, so a value
// is rounded at most once, whether or not the compiler fuses the sum.
#pragma once

#include <bit>
#include <cstddef>
#include <cstring>
#include <type_traits>

#include "formats/parts.h"
#include "formats/vectors.h"

namespace qmill {

template <class F>
concept ScalarFormat = ScalarEncoding<typename F::Encoding>;

template <class F>
concept VectorFormat = VectorEncoding<typename F::Encoding>;

/// Any format but the dense ones.
template <class F>
concept BlockFormat = ScalarFormat<F> || VectorFormat<F>;

/// For exponents in [-149, 127].
constexpr float power_of_two(int exponent) {
  return std::bit_cast<float>(exponent >= -126 ? (exponent + 127) << 23 : 1 << (exponent + 149));
}

/// The value of `code` in the encoding `E`, which ignores the fields that it does not have.
template <ScalarEncoding E>
constexpr float decode(float d, float m, int scale, int min, int code) {
  if constexpr (ScaledBy<E, Scaling::kBlock, Scaling::kLongBlock>) {
    return d * static_cast<float>(E::level(code));
  } else if constexpr (E::kScaling == Scaling::kFloat8) {
    return Float8{static_cast<uint8_t>(scale)}.magnitude() / 2 * static_cast<float>(E::level(code));
  } else if constexpr (E::kScaling == Scaling::kBlockOffset) {
    return d * static_cast<float>(code) + m;
  } else if constexpr (E::kScaling == Scaling::kBlockZero) {
    return d * static_cast<float>(code - min);
  } else if constexpr (E::kScaling == Scaling::kExponent) {
    return power_of_two(scale) * static_cast<float>(E::level(code));
  } else if constexpr (E::kScaling == Scaling::kScale16 || E::kScaling == Scaling::kScale32) {
    return d * static_cast<float>(scale) * static_cast<float>(E::level(code));
  } else {
    return d * static_cast<float>(scale) * static_cast<float>(code) - m * static_cast<float>(min);
  }
}

/// Writes the N values of a block.
template <ScalarEncoding E, int N>
constexpr void decode(const Parts<N>& parts, float* values) {
  constexpr int kGroup = E::kGroupValues;
  const float d = parts.d.to_float();
  const float m = parts.m.to_float();
  for (int g = 0; g < N / kGroup; ++g) {
    const int scale = parts.scale[g];
    const int min = parts.min[g];
    for (int i = g * kGroup; i < (g + 1) * kGroup; ++i) {
      values[i] = decode<E>(d, m, scale, min, parts.code[i]);
    }
  }
}

template <VectorEncoding E>
constexpr void decode(const VectorParts& parts, float* values) {
  const float d = parts.d.to_float();
  for (int i = 0; i < 256; ++i) {
    const int level = E::entry_level(parts.index[i / E::kVectorValues], i);
    values[i] =
        E::decode(d, parts.scale[i / E::kGroupValues], level, parts.signs[i / E::kSignValues], i);
  }
}

/// Block `index` of `blocks`, which need no alignment.
template <class F>
typename F::Block load_block(const std::byte* blocks, size_t index) {
  typename F::Block block;
  std::memcpy(&block, blocks + index * sizeof(block), sizeof(block));
  return block;
}

template <class F>
void store_block(std::byte* blocks, size_t index, const typename F::Block& block) {
  std::memcpy(blocks + index * sizeof(block), &block, sizeof(block));
}

/// Writes the `F::kValues` values of a block of any format, without any outer scale.
template <class F>
constexpr void decode_block(const typename F::Block& block, float* values) {
  if constexpr (BlockFormat<F>) {
    decode<typename F::Encoding>(F::split(block), values);
  } else if constexpr (std::is_same_v<typename F::Block, float>) {
    *values = block;
  } else {
    *values = block.to_float();
  }
}

}  // namespace qmill
