// Predicated writes to global memory. In an unrolled epilogue the compiler would branch around
// each.
#pragma once

#include "cuda/ptx/arch.cuh"

namespace qmill::ptx {

#define QMILL_IF(instruction) "{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p " instruction ";\n}"

__device__ inline void st_if(bool condition, void* place, uint16_t bits) {
  asm volatile(QMILL_IF("st.global.b16 [%1], %2")::"r"(int{condition}), "l"(place), "h"(bits));
}

__device__ inline void st_if(bool condition, void* place, uint32_t bits) {
  asm volatile(QMILL_IF("st.global.b32 [%1], %2")::"r"(int{condition}), "l"(place), "r"(bits));
}

__device__ inline void st_if(bool condition, void* place, float2 pair) {
  asm volatile(QMILL_IF("st.global.v2.f32 [%1], {%2, %3}")::"r"(int{condition}), "l"(place),
               "f"(pair.x), "f"(pair.y));
}

/// Adds to an aligned pair of floats. It returns nothing, so nothing waits for it.
__device__ inline void red_add_if(bool condition, float* place, float2 pair) {
  if constexpr (kSm90) {
    asm volatile(QMILL_IF("red.global.add.v2.f32 [%1], {%2, %3}")::"r"(int{condition}), "l"(place),
                 "f"(pair.x), "f"(pair.y));
  } else if (condition) {
    atomicAdd(place, pair.x);
    atomicAdd(place + 1, pair.y);
  }
}

#undef QMILL_IF

}  // namespace qmill::ptx
