// Hopper's asynchronous matrix instructions on 8-bit operands. A is laid out as for `mma_m16n8k32`,
// and a row of B runs along the 32 summed values.
#pragma once

#include "cuda/ptx/wgmma.cuh"

namespace qmill::ptx {

/// As `pin`, for the sums of either type.
template <class Sum, int N>
__device__ __forceinline__ void pin_sums(Sum (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (std::is_integral_v<Sum>) {
      asm volatile("" : "+r"(sums[i])::"memory");
    } else {
      asm volatile("" : "+f"(sums[i])::"memory");
    }
  }
}

// clang-format off
#define QMILL_INTS16(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3]), \
  "+r"(d[i + 4]), "+r"(d[i + 5]), "+r"(d[i + 6]), "+r"(d[i + 7])
#define QMILL_INTS64(i) QMILL_INTS16(i), QMILL_INTS16(i + 8), QMILL_INTS16(i + 16), QMILL_INTS16(i + 24)
#define QMILL_INTS128(i) QMILL_INTS64(i), QMILL_INTS64(i + 32)
#define QMILL_INTS192(i) QMILL_INTS128(i), QMILL_INTS64(i + 64)
#define QMILL_INTS256(i) QMILL_INTS128(i), QMILL_INTS128(i + 64)

#define QMILL_WGMMA8(n, operands, types, scales, bind) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32." types \
               " {" QMILL_D##n "}, " operands ", " scales ";" : bind##n(0) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits))
#define QMILL_WGMMA8_OF_WIDTH_N(...) \
  if constexpr (N == 64) QMILL_WGMMA8(64, "{%32, %33, %34, %35}, %36", __VA_ARGS__); \
  if constexpr (N == 128) QMILL_WGMMA8(128, "{%64, %65, %66, %67}, %68", __VA_ARGS__); \
  if constexpr (N == 192) QMILL_WGMMA8(192, "{%96, %97, %98, %99}, %100", __VA_ARGS__); \
  if constexpr (N == 256) QMILL_WGMMA8(256, "{%128, %129, %130, %131}, %132", __VA_ARGS__);
// clang-format on

/// d[64, N] += a[64, 32] * b, in E4M3. The tensor cores keep only about 14 bits of these sums.
template <int N>
requires(N % 64 == 0) __device__
    inline void wgmma8(float (&d)[N / 2], const uint32_t (&a)[4], MatrixDescriptor b) {
  if constexpr (kHopper) {
    QMILL_WGMMA8_OF_WIDTH_N("f32.e4m3.e4m3", "1, 1, 1", QMILL_BIND)
  }
}

/// The same in int8, which is exact.
template <int N>
requires(N % 64 == 0) __device__
    inline void wgmma8(int32_t (&d)[N / 2], const uint32_t (&a)[4], MatrixDescriptor b) {
  if constexpr (kHopper) {
    QMILL_WGMMA8_OF_WIDTH_N("s32.s8.s8", "1", QMILL_INTS)
  }
}

}  // namespace qmill::ptx
