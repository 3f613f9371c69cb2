#include "support/reference_decode.h"

#include <bit>
#include <cmath>
#include <cstdint>

#include "base/require.h"

namespace qmill::test {
namespace {

/// Reads fields of a block. `at` is the byte where a field's array starts.
struct Reader {
  const std::byte* block;

  int byte(int at) const { return std::to_integer<int>(block[at]); }
  int signed_byte(int at) const { return static_cast<int8_t>(byte(at)); }
  uint32_t word(int at) const { return byte(at) + 256 * byte(at + 1); }

  /// Field t, where each run of bytes gives one field each from its lowest bits, then the next.
  int planar(int at, int width, int run, int t) const {
    const int planes = 8 / width;
    return (byte(at + run * (t / (run * planes)) + t % run) >> (width * (t / run % planes))) %
           (1 << width);
  }

  double half(int at) const {
    const uint32_t exponent = word(at) / 1024 % 32;
    const uint32_t fraction = word(at) % 1024;
    const double size = exponent == 0 ? fraction : (1024.0 + fraction) * (1 << (exponent - 1));
    return (word(at) >= 0x8000 ? -size : size) * 0x1p-24;
  }

  /// The six-bit scale and min of group g of Q4_K and Q5_K.
  int scale(int g) const {
    return g < 4 ? byte(4 + g) % 64 : byte(8 + g) % 16 + 16 * (byte(g) / 64);
  }
  int min(int g) const {
    return g < 4 ? byte(8 + g) % 64 : byte(8 + g) / 16 + 16 * (byte(4 + g) / 64);
  }
};

struct Terms {
  double product;
  double offset = 0;
};

Terms terms(Format format, Reader b, int i) {
  const int g = i / 32;
  const int u = i / 16;
  switch (format) {
    case Format::kF32:
      return {std::bit_cast<float>(b.word(0) | b.word(2) << 16)};
    case Format::kF16:
      return {b.half(0)};
    case Format::kBF16:
      return {std::bit_cast<float>(b.word(0) << 16)};
    case Format::kQ4_0:
      return {b.half(0) * (b.planar(2, 4, 16, i) - 8)};
    case Format::kQ4_1:
      return {b.half(0) * b.planar(4, 4, 16, i), b.half(2)};
    case Format::kQ5_0:
      return {b.half(0) * (b.planar(6, 4, 16, i) + 16 * b.planar(2, 1, 1, i) - 16)};
    case Format::kQ5_1:
      return {b.half(0) * (b.planar(8, 4, 16, i) + 16 * b.planar(4, 1, 1, i)), b.half(2)};
    case Format::kQ8_0:
      return {b.half(0) * b.signed_byte(2 + i)};
    case Format::kQ2_K:
      return {b.half(80) * (b.byte(u) % 16) * b.planar(16, 2, 32, i),
              -b.half(82) * (b.byte(u) / 16)};
    case Format::kQ3_K:
      return {b.half(108) * (b.planar(96, 4, 8, u) + 16 * b.planar(104, 2, 4, u) - 32) *
              (b.planar(32, 2, 32, i) + 4 * b.planar(0, 1, 32, i) - 4)};
    case Format::kQ4_K:
      return {b.half(0) * b.scale(g) * b.planar(16, 4, 32, i), -b.half(2) * b.min(g)};
    case Format::kQ5_K:
      return {b.half(0) * b.scale(g) * (b.planar(48, 4, 32, i) + 16 * b.planar(16, 1, 32, i)),
              -b.half(2) * b.min(g)};
    case Format::kQ6_K:
      return {b.half(208) * b.signed_byte(192 + u) *
              (b.planar(0, 4, 64, i) + 16 * b.planar(128, 2, 32, i) - 32)};
  }
  fail("no reference decoder for ", format);
}

}  // namespace

DecodedWeights reference_decode(Format format, std::span<const std::byte> blocks) {
  const FormatInfo& info = format_info(format);
  DecodedWeights decoded;
  decoded.values.reserve(blocks.size() / info.block_bytes * info.block_values);
  decoded.magnitudes.reserve(decoded.values.capacity());
  for (size_t at = 0; at < blocks.size(); at += info.block_bytes) {
    for (int i = 0; i < info.block_values; ++i) {
      const auto [product, offset] = terms(format, {&blocks[at]}, i);
      decoded.values.push_back(product + offset);
      decoded.magnitudes.push_back(std::abs(product) + std::abs(offset));
    }
  }
  return decoded;
}

}  // namespace qmill::test
