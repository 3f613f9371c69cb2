// The vector operations for any processor. Pointers need no more than their type's alignment.
#pragma once

#include <cstring>

#include "base/float16.h"
#include "cpu/simd/vectors.h"

namespace qmill::cpu {

struct Portable {
  static constexpr int kLanes = cpu::kLanes;
  /// How many vectors a loop may keep its sums in. These vectors fit no register.
  static constexpr int kSumRegisters = 0;
  static constexpr ByteProducts kByteProducts = ByteProducts::kPairs;

  static F32x8 splat(float x) { return F32x8{x, x, x, x, x, x, x, x}; }
  static U32x8 splat(uint32_t x) { return U32x8{} + x; }

  static F32x8 load(const float* from) { return copy<F32x8>(from); }
  static U32x8 load(const uint32_t* from) { return copy<U32x8>(from); }
  static F32x8 load(const BFloat16* from) { return (F32x8)(widen(from) << 16); }
  static F32x8 load(const Half* from) { return from_halves(widen(from)); }
  /// Gives a 256th of each number, and reads a NaN as 480.
  static F32x8 load_e4m3(const uint8_t* from) {
    return from_halves((U32x8)load_signed(from) << 7 & 0xBF80);
  }
  static I32x8 load_signed(const uint8_t* from) {
    using I8x8 = int8_t __attribute__((vector_size(8)));
    return __builtin_convertvector(copy<I8x8>(from), I32x8);
  }
  static void store(float* to, F32x8 x) { std::memcpy(to, &x, sizeof(x)); }

  /// Replaces each byte, which is less than 16, by that entry of `table`.
  static U32x8 look_up_bytes(const int8_t* table, U32x8 indices) {
    auto bytes = (I8x32)indices;
#pragma GCC unroll 1
    for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = table[bytes[i]];
    return (U32x8)bytes;
  }
  /// Replaces each lane by that entry of `table`.
  static U32x8 gather(const uint32_t* table, U32x8 indices) {
    for (int i = 0; i < kLanes; ++i) indices[i] = table[indices[i]];
    return indices;
  }

  /// a * b + c.
  static F32x8 fma(F32x8 a, F32x8 b, F32x8 c) { return a * b + c; }

  /// Multiplies unsigned bytes by signed ones and adds neighbours. The sums must fit.
  static I16x16 multiply_bytes(U32x8 a, U32x8 b) {
    return (I16x16)((U16x16)a & 255) * even_bytes(b) + (I16x16)((U16x16)a >> 8) * odd_bytes(b);
  }
  /// The same for signed bytes on both sides. `b` holds no -128.
  static I16x16 multiply_signed_bytes(U32x8 a, U32x8 b) {
    return even_bytes(a) * even_bytes(b) + odd_bytes(a) * odd_bytes(b);
  }
  static I32x8 add_pairs(I16x16 x) { return ((I32x8)((U32x8)x << 16) >> 16) + ((I32x8)x >> 16); }

 private:
  template <class Vector>
  static Vector copy(const void* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof(vector));
    return vector;
  }
  static U32x8 widen(const void* from) {
    using U16x8 = uint16_t __attribute__((vector_size(16)));
    return __builtin_convertvector(copy<U16x8>(from), U32x8);
  }
  static F32x8 from_halves(U32x8 bits) {
    const auto magnitude = (I32x8)(bits & 0x7FFF);
    const I32x8 normal = (magnitude << 13) + 0x38000000 + ((magnitude >= 0x7C00) & 0x38000000);
    const auto subnormal = (I32x8)(__builtin_convertvector(magnitude, F32x8) * 0x1p-24F);
    const I32x8 is_subnormal = magnitude < 0x400;
    return (F32x8)((U32x8)((subnormal & is_subnormal) | (normal & ~is_subnormal)) | (bits & 0x8000)
                                                                                        << 16);
  }
  static I16x16 even_bytes(U32x8 x) { return (I16x16)((U16x16)x << 8) >> 8; }
  static I16x16 odd_bytes(U32x8 x) { return (I16x16)x >> 8; }
};

}  // namespace qmill::cpu
