// The operations of `Portable` in AVX2, FMA and F16C. See target.h for where to include this.
#pragma once

#include <immintrin.h>

#include "base/float16.h"
#include "cpu/simd/target.h"
#include "cpu/simd/vectors.h"

QMILL_BEGIN_TARGET("avx2,fma,f16c")

namespace qmill::cpu {

struct Avx2 {
  static constexpr int kLanes = cpu::kLanes;
  static constexpr int kSumRegisters = 12;
  static constexpr ByteProducts kByteProducts = ByteProducts::kPairs;

  static F32x8 splat(float x) { return _mm256_set1_ps(x); }
  static U32x8 splat(uint32_t x) { return (U32x8)_mm256_set1_epi32(static_cast<int>(x)); }

  static F32x8 load(const float* from) { return _mm256_loadu_ps(from); }
  static U32x8 load(const uint32_t* from) {
    return (U32x8)_mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(from));
  }
  static F32x8 load(const BFloat16* from) {
    return (F32x8)((U32x8)_mm256_cvtepu16_epi32(load_16_bytes(from)) << 16);
  }
  static F32x8 load(const Half* from) { return _mm256_cvtph_ps(load_16_bytes(from)); }
  static F32x8 load_e4m3(const uint8_t* from) {
    const __m128i wide =
        _mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i_u*>(from)));
    return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), _mm_slli_epi16(wide, 7)));
  }
  static I32x8 load_signed(const uint8_t* from) {
    return (I32x8)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i_u*>(from)));
  }
  static void store(float* to, F32x8 x) { _mm256_storeu_ps(to, x); }

  static U32x8 look_up_bytes(const int8_t* table, U32x8 indices) {
    return (U32x8)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16_bytes(table)),
                                      (__m256i)indices);
  }
  static U32x8 gather(const uint32_t* table, U32x8 indices) {
    return (U32x8)_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), (__m256i)indices, 4);
  }

  static F32x8 fma(F32x8 a, F32x8 b, F32x8 c) { return _mm256_fmadd_ps(a, b, c); }

  static I16x16 multiply_bytes(U32x8 a, U32x8 b) {
    return (I16x16)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
  }
  static I16x16 multiply_signed_bytes(U32x8 a, U32x8 b) {
    return (I16x16)_mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)a),
                                        _mm256_sign_epi8((__m256i)b, (__m256i)a));
  }
  static I32x8 add_pairs(I16x16 x) {
    return (I32x8)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1));
  }

 private:
  static __m128i load_16_bytes(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i_u*>(from));
  }
};

}  // namespace qmill::cpu
