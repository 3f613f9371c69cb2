// Like the kernels that include it, this is compiled once for each instruction set `V`.
#pragma once

#include <initializer_list>

#include "cpu/simd/vectors.h"

namespace qmill::cpu {

/// 2^x for x <= 0, to within 3e-7. It is 0 below -126.5, and keeps a NaN.
template <class V>
[[gnu::always_inline]] inline F32<V> exp2_of_negative(F32<V> x) {
  const F32<V> least = V::splat(-127.0F);
  x = least > x ? least : x;
  const F32<V> shifted = x + 0x1.8p23F;  // Rounds to an integer, which the low bits then hold.
  const F32<V> rest = x - (shifted - 0x1.8p23F);
  F32<V> power = V::splat(1.5403530e-4F);  // Taylor's series: ln(2)^n / n!.
  for (const float term :
       {1.3333558e-3F, 9.6181291e-3F, 5.5504109e-2F, 0.24022651F, 0.69314718F, 1.0F}) {
    power = V::fma(power, rest, V::splat(term));
  }
  return power * (F32<V>)(((U32<V>)shifted + 127) << 23);
}

}  // namespace qmill::cpu
