// The operations of `Portable` in NEON with dot products. See target.h for where to include this.
#pragma once

#include <arm_neon.h>

#include <cstring>

#include "base/float16.h"
#include "cpu/simd/target.h"
#include "cpu/simd/vectors.h"

QMILL_BEGIN_TARGET("arch=armv8.2-a+dotprod")

namespace qmill::cpu {

struct Neon {
  static constexpr int kLanes = 4;
  static constexpr int kSumRegisters = 24;
  static constexpr ByteProducts kByteProducts = ByteProducts::kSignedQuads;

  using Floats = F32<Neon>;
  using Ints = I32<Neon>;
  using Words = U32<Neon>;

  static Floats splat(float x) { return vdupq_n_f32(x); }

  static Floats load(const float* from) { return vld1q_f32(from); }
  static Words load(const uint32_t* from) { return vld1q_u32(from); }
  static Floats load(const BFloat16* from) {
    return (Floats)vshll_n_u16(vld1_u16(&from->bits), 16);
  }
  static Floats load(const Half* from) { return vcvt_f32_f16((float16x4_t)vld1_u16(&from->bits)); }
  static Floats load_e4m3(const uint8_t* from) {
    return vcvt_f32_f16((float16x4_t)(vshl_n_s16(widen_bytes(from), 7) & ~0x4000));
  }
  static Ints load_signed(const uint8_t* from) { return vmovl_s16(widen_bytes(from)); }
  static void store(float* to, Floats x) { vst1q_f32(to, x); }

  static Words look_up_bytes(const int8_t* table, Words indices) {
    return (Words)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices);
  }
  static Words gather(const uint32_t* table, Words indices) {
    return Words{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
  }

  static Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

  template <int Quads>
  [[gnu::always_inline]] static Ints dot(const Words (&codes)[Quads], const uint32_t* x) {
    int32x4_t total = vdupq_n_s32(0);
#pragma GCC unroll 2
    for (int q = 0; q < Quads; q += 4) {
      const auto four = (int8x16_t)vld1q_u32(x + q);
      total = vdotq_laneq_s32(total, (int8x16_t)codes[q], four, 0);
      total = vdotq_laneq_s32(total, (int8x16_t)codes[q + 1], four, 1);
      total = vdotq_laneq_s32(total, (int8x16_t)codes[q + 2], four, 2);
      total = vdotq_laneq_s32(total, (int8x16_t)codes[q + 3], four, 3);
    }
    return total;
  }

 private:
  static int16x4_t widen_bytes(const uint8_t* from) {
    uint32_t bytes = 0;
    std::memcpy(&bytes, from, sizeof(bytes));
    return vget_low_s16(vmovl_s8(vcreate_s8(bytes)));
  }
};

}  // namespace qmill::cpu
