#include "support/reference_decode.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "base/require.h"
#include "formats/codebooks/iq1.h"
#include "formats/codebooks/iq2.h"
#include "formats/codebooks/iq3.h"
#include "formats/codebooks/iq4.h"
#include "formats/list.h"

namespace qmill::test {
namespace {

double half_value(uint32_t bits) {
  const uint32_t exponent = bits / 1024 % 32;
  const uint32_t fraction = bits % 1024;
  const double size = exponent == 0 ? fraction : (1024.0 + fraction) * (1 << (exponent - 1));
  return (bits >= 0x8000 ? -size : size) * 0x1p-24;
}

double e4m3_size(int bits) {
  const int exponent = bits / 8 % 16;
  return exponent == 0 ? bits % 8 * 0x1p-9 : std::ldexp(8 + bits % 8, exponent - 10);
}

double e2m1_value(int code) {
  constexpr std::array kSizes = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  return code < 8 ? kSizes[code] : -kSizes[code - 8];
}

/// The codebooks are the library's own, which formats_test.cpp pins to the `gguf` package.
template <class Book>
double entry(int index, int j) {
  const int width = 16 / Book::kValues;
  return Book::kLevels[(Book::kEntries[index] >> width * j) % (1 << width)];
}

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

  /// Digit t in base three, where each of `run` bytes, read as a fraction, gives one in turn.
  int trit(int at, int run, int t) const {
    return static_cast<int>(byte(at + t % run) / 256.0 * std::pow(3, t / run + 1)) % 3;
  }

  /// `width` bits from bit `first` of the array.
  int bits(int at, int first, int width) const {
    int value = 0;
    for (int i = 0; i < width; ++i)
      value += (byte(at + (first + i) / 8) >> (first + i) % 8) % 2 << i;
    return value;
  }
  int field(int at, int width, int t) const { return bits(at, width * t, width); }
  int sign(int at, int bit) const { return 1 - 2 * bits(at, bit, 1); }

  /// Sign j of eight, of which seven are stored and an even number are negative.
  int even_sign(int at, int first, int j) const {
    return j < 7 ? sign(at, first + j) : 1 - 2 * (std::popcount(0U + bits(at, first, 7)) % 2);
  }

  double half(int at) const { return half_value(word(at)); }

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
  const int v = i / 8;
  const int l = v % 4;
  const int j = i % 8;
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
              -b.half(82) * (b.byte(u) >> 4)};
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
    case Format::kMXFP4:
      return {std::ldexp(e2m1_value(b.planar(1, 4, 16, i)), b.byte(0) - 127)};
    case Format::kNVFP4:
      return {e4m3_size(b.byte(u)) * e2m1_value(b.planar(4, 4, 8, i))};
    case Format::kF8_E4M3:
    case Format::kF8_E4M3_128:
      return {b.sign(0, 7) * e4m3_size(b.byte(0))};
    case Format::kI8:
      return {1.0 * b.signed_byte(0)};
    case Format::kQ1_0:
      return {b.half(0) * -b.sign(2, i)};
    case Format::kQ2_0:
      return {b.half(0) * (b.field(2, 2, i) - 1)};
    case Format::kTQ2_0:
      return {b.half(64) * (b.planar(0, 2, 32, i) - 1)};
    case Format::kTQ1_0: {
      const int trit = i < 160   ? b.trit(0, 32, i)
                       : i < 240 ? b.trit(32, 16, i - 160)
                                 : b.trit(48, 4, i - 240);
      return {b.half(52) * (trit - 1)};
    }
    case Format::kIQ4_NL:
      return {b.half(0) * codebook::IQ4::kLevels[b.planar(2, 4, 16, i)]};
    case Format::kIQ4_XS:
      return {b.half(0) * (b.field(4, 4, g) + 16 * b.field(2, 2, g) - 32) *
              codebook::IQ4::kLevels[b.planar(8, 4, 16, i)]};
    case Format::kIQ2_XXS:
      return {b.half(0) * (2 * b.bits(2, 64 * g + 60, 4) + 1) / 8 *
              entry<codebook::IQ2_XXS>(b.byte(2 + 8 * g + l), j) *
              b.even_sign(2, 64 * g + 32 + 7 * l, j)};
    case Format::kIQ2_XS:
      return {b.half(0) * (2 * b.field(66, 4, u) + 1) / 8 *
              entry<codebook::IQ2_XS>(b.bits(2, 16 * v, 9), j) * b.even_sign(2, 16 * v + 9, j)};
    case Format::kIQ2_S:
      return {b.half(0) * (2 * b.field(74, 4, u) + 1) / 8 *
              entry<codebook::IQ2_S>(b.byte(2 + v) + 256 * b.field(66, 2, v), j) * b.sign(34, i)};
    case Format::kIQ3_XXS:
      return {b.half(0) * (2 * b.bits(66, 32 * g + 28, 4) + 1) / 4 *
              entry<codebook::IQ3_XXS>(b.byte(2 + i / 4), i % 4) *
              b.even_sign(66, 32 * g + 7 * l, j)};
    case Format::kIQ3_S:
      return {b.half(0) * (2 * b.field(106, 4, g) + 1) *
              entry<codebook::IQ3_S>(b.byte(2 + i / 4) + 256 * b.field(66, 1, i / 4), i % 4) *
              b.sign(74, i)};
    case Format::kIQ1_S: {
      const double scale = b.half(0) * (2 * b.bits(34, 16 * g + 12, 3) + 1) / 8;
      const int index = b.byte(2 + v) + 256 * b.bits(34, 16 * g + 3 * l, 3);
      return {scale * entry<codebook::IQ1>(index, j), scale * b.sign(34, 16 * g + 15)};
    }
    case Format::kIQ1_M: {
      uint32_t d = 0;
      for (int t = 0; t < 4; ++t) d += b.bits(48, 16 * t + 12, 4) << 4 * t;
      const double scale = half_value(d) * (2 * b.bits(48, 16 * (u / 4) + 3 * (u % 4), 3) + 1) / 8;
      const int index = b.byte(v) + 256 * b.bits(32, 4 * v, 3);
      return {scale * entry<codebook::IQ1>(index, j), scale * b.sign(32, 4 * v + 3)};
    }
    default:
      fail("no reference decoder for ", format);
  }
}

}  // namespace

DecodedWeights reference_decode(Format format, std::span<const std::byte> blocks) {
  const FormatInfo info = needs_scales(format) ? FormatInfo{format, "", 1, 1} : format_info(format);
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
