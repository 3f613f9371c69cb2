// `mma_m16n8k16` on Turing, whose tensor cores take 8 columns at a time and have no bf16. The
// fragments are those of mma.cuh.
#pragma once

#include <cstdint>

namespace qmill::ptx::turing {

/// d += a * b.
__device__ inline void mma_f16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i == 0 ? b0 : b1));
  }
}

/// `sum` plus the dot product of two pairs of bf16.
__device__ inline float dot_bf16(uint32_t x, uint32_t y, float sum) {
  sum = fmaf(__uint_as_float(x << 16), __uint_as_float(y << 16), sum);
  return fmaf(__uint_as_float(x & 0xFFFF0000), __uint_as_float(y & 0xFFFF0000), sum);
}

/// d + a * b over eight columns. It is a call because a kernel has hundreds of these products.
__device__ __noinline__ inline float4 fma_m16n8k8_bf16(float4 d, uint32_t a0, uint32_t a1,
                                                       uint32_t b) {
  constexpr unsigned kAllLanes = 0xFFFFFFFF;
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const uint32_t upper = __shfl_sync(kAllLanes, a0, pair, 4);
    const uint32_t lower = __shfl_sync(kAllLanes, a1, pair, 4);
    const uint32_t left = __shfl_sync(kAllLanes, b, threadIdx.x % 4 * 8 + pair);
    const uint32_t right = __shfl_sync(kAllLanes, b, threadIdx.x % 4 * 8 + 4 + pair);
    d = {dot_bf16(upper, left, d.x), dot_bf16(upper, right, d.y), dot_bf16(lower, left, d.z),
         dot_bf16(lower, right, d.w)};
  }
  return d;
}

/// d += a * b, on the fp32 units. Converted to fp16, the operands would lose their range.
__device__ inline void mma_bf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  float4 sums{d[0], d[1], d[2], d[3]};
  sums = fma_m16n8k8_bf16(sums, a[0], a[1], b0);
  sums = fma_m16n8k8_bf16(sums, a[2], a[3], b1);
  d[0] = sums.x;
  d[1] = sums.y;
  d[2] = sums.z;
  d[3] = sums.w;
}

}  // namespace qmill::ptx::turing
