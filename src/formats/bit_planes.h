// The two ways in which GGUF's blocks pack narrow fields into bytes.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace qmill {

static_assert(std::endian::native == std::endian::little, "blocks are read in place");

template <size_t N>
using Bytes = std::array<uint8_t, N>;

/// Bits [Shift, Shift + Width) of a series of values. Each run of `Run` bytes holds `Run` fields in
/// its lowest bits, the next `Run` fields in the bits above, and so on.
template <int Width, int Run, int Shift = 0>
struct Planes {
  static constexpr int kPlanes = 8 / Width;
  static constexpr int kMask = (1 << Width) - 1;

  /// ORs the fields into `values`.
  template <size_t N>
  static constexpr void read(const Bytes<N>& bytes, Bytes<N * kPlanes>& values) {
    const Bytes<N> copy = bytes;  // Cannot alias `values`, so the loop becomes vector code.
    for (size_t run = 0; run < N; run += Run) {
      for (int plane = 0; plane < kPlanes; ++plane) {
        for (int i = 0; i < Run; ++i) {
          const auto field = static_cast<uint8_t>((copy[run + i] >> (plane * Width)) & kMask);
          values[run * kPlanes + plane * Run + i] |= static_cast<uint8_t>(field << Shift);
        }
      }
    }
  }

  template <size_t N>
  static constexpr Bytes<N / kPlanes> write(const Bytes<N>& values) {
    Bytes<N / kPlanes> bytes{};
    for (size_t run = 0; run < bytes.size(); run += Run) {
      for (int plane = 0; plane < kPlanes; ++plane) {
        for (int i = 0; i < Run; ++i) {
          const int field = (values[run * kPlanes + plane * Run + i] >> Shift) & kMask;
          bytes[run + i] |= static_cast<uint8_t>(field << (plane * Width));
        }
      }
    }
    return bytes;
  }
};

/// Bit `Shift` of a series of values, in order from the lowest bit of the first byte. Moves eight
/// at a time by multiplication, as compilers make no vector code of this.
template <int Shift>
struct BitSeries {
  static constexpr uint64_t kOnes = 0x0101010101010101;

  /// ORs the bits into `values`.
  template <size_t N>
  static constexpr void read(const Bytes<N>& bytes, Bytes<N * 8>& values) {
    auto words = std::bit_cast<std::array<uint64_t, N>>(values);
    for (size_t i = 0; i < N; ++i) {
      const uint64_t diagonal = (bytes[i] * kOnes) & 0x8040201008040201;
      words[i] |= (((diagonal + 0x7F * kOnes) >> 7) & kOnes) << Shift;
    }
    values = std::bit_cast<Bytes<N * 8>>(words);
  }

  template <size_t N>
  static constexpr Bytes<N / 8> write(const Bytes<N>& values) {
    const auto words = std::bit_cast<std::array<uint64_t, N / 8>>(values);
    Bytes<N / 8> bytes{};
    for (size_t i = 0; i < bytes.size(); ++i) {
      bytes[i] = static_cast<uint8_t>((((words[i] >> Shift) & kOnes) * 0x0102040810204080) >> 56);
    }
    return bytes;
  }
};

}  // namespace qmill
