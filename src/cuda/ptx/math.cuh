#pragma once

#include <cstdint>

#include "cuda/ptx/arch.cuh"

namespace qmill::ptx {

/// 2^x to two units in the last place, with 0 for subnormal results.
__device__ inline float ex2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// tanh(x) to a relative error of 2^-11.
__device__ inline float tanh_approx(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Byte i of the result is the byte of `high`:`low` that nibble i of `selector` names, or that
/// byte's sign in every bit if the nibble's top bit is set.
__device__ inline uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

/// The two low bytes of `codes`, which are finite E4M3 numbers, as fp16.
__device__ inline uint32_t cvt_f16x2_e4m3x2(uint32_t codes) {
  uint32_t result;
  if constexpr (kSm90) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(result) : "h"(static_cast<uint16_t>(codes)));
  } else {  // Moved into place, the bits read as 1/256 of the value.
    asm("fma.rn.f16x2 %0, %1, %2, %3;"
        : "=r"(result)
        : "r"(prmt(codes, 0, 0x9180) << 7 & 0xBF80BF80), "r"(0x5C005C00), "r"(0));
  }
  return result;
}

/// Makes the compiler have a 64-bit `value` ready at this point, and know nothing more of it after.
template <class T>
__device__ inline void materialize(T& value) {
  asm volatile("" : "+l"(value));
}

/// 1 / x to one unit in the last place, with 0 for subnormal results.
__device__ inline float rcp_approx(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// The square root to two units in the last place. A subnormal x counts as 0.
__device__ inline float sqrt_approx(float x) {
  float y;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// `sum` plus the dot product of the halves of `halves` and the low (0) or high (1) two of `bytes`.
__device__ inline uint32_t dp2a(uint32_t halves, uint32_t bytes, int high, uint32_t sum) {
  return high != 0 ? __dp2a_hi(halves, bytes, sum) : __dp2a_lo(halves, bytes, sum);
}

}  // namespace qmill::ptx
