// The operations of `Portable` in AVX-512 with VNNI. See target.h for where to include this.
#pragma once

// GCC 12 takes the intrinsics' undefined vectors for uninitialized variables.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "base/float16.h"
#include "cpu/simd/target.h"
#include "cpu/simd/vectors.h"

// A compiler never chooses an AMX instruction by itself.
QMILL_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c,amx-tile,amx-int8")

namespace qmill::cpu {

struct Avx512 {
  static constexpr int kLanes = 16;
  /// More fit, but the activations of more tokens would evict each other from the L1 cache.
  static constexpr int kSumRegisters = 8;
  static constexpr ByteProducts kByteProducts = ByteProducts::kUnsignedQuads;

  using Floats = F32<Avx512>;
  using Ints = I32<Avx512>;
  using Words = U32<Avx512>;

  static Floats splat(float x) { return _mm512_set1_ps(x); }

  static Floats load(const float* from) { return _mm512_loadu_ps(from); }
  static Words load(const uint32_t* from) { return (Words)_mm512_loadu_si512(from); }
  static Floats load(const BFloat16* from) {
    return (Floats)((Words)_mm512_cvtepu16_epi32(_mm256_loadu_epi16(from)) << 16);
  }
  static Floats load(const Half* from) { return _mm512_cvtph_ps(_mm256_loadu_epi16(from)); }
  static Floats load_e4m3(const uint8_t* from) {
    const __m256i wide = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_epi8(from)), 7);
    return _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), wide));
  }
  static Ints load_signed(const uint8_t* from) {
    return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_epi8(from));
  }
  static void store(float* to, Floats x) { _mm512_storeu_ps(to, x); }

  static Words look_up_bytes(const int8_t* table, Words indices) {
    return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_epi8(table)),
                                      (__m512i)indices);
  }
  static Words gather(const uint32_t* table, Words indices) {
    return (Words)_mm512_i32gather_epi32((__m512i)indices, table, 4);
  }

  static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  template <int Quads>
  [[gnu::always_inline]] static Ints dot(const Words (&codes)[Quads], const uint32_t* x) {
    __m512i total = _mm512_setzero_si512();
#pragma GCC unroll 8
    for (int q = 0; q < Quads; ++q) {
      total =
          _mm512_dpbusd_epi32(total, (__m512i)codes[q], _mm512_set1_epi32(static_cast<int>(x[q])));
    }
    return (Ints)total;
  }
};

}  // namespace qmill::cpu
