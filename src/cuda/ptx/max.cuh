#pragma once

namespace qmill::ptx {

/// Unlike `fmaxf`, gives NaN if either is one.
__device__ inline float max_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

}  // namespace qmill::ptx
