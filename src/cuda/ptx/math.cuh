#pragma once

namespace qmill::ptx {

/// 2^x to two units in the last place, with 0 for subnormal results.
__device__ inline float ex2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace qmill::ptx
