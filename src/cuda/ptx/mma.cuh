// Warp-wide matrix instructions. Lane l is `group` l / 4 and `pair` l % 4; a register holds two
// neighbouring 16-bit values.
//
//   A, 16 x 16:  a[i] is row group + 8 (i % 2), columns 2 pair + 8 (i / 2) and the next.
//   B, 16 x 8:   b[i] is column group, rows 2 pair + 8 i and the next.
//   D, 16 x 8:   d[i] is row group + 8 (i / 2), column 2 pair + i % 2.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "cuda/ptx/arch.cuh"
#include "cuda/ptx/mma_turing.cuh"

namespace qmill::ptx {

/// d += a * b, on operands of type T: `half` or `nv_bfloat16`.
template <class T>
__device__ inline void mma_m16n8k16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
#define QMILL_MMA(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  constexpr bool kHalf = std::is_same_v<T, half>;
  if constexpr (kTuring) {
    kHalf ? turing::mma_f16(d, a, b0, b1) : turing::mma_bf16(d, a, b0, b1);
  } else if constexpr (kHalf) {
    QMILL_MMA("f16");
  } else {
    QMILL_MMA("bf16");
  }
#undef QMILL_MMA
}

/// Loads four 8 x 8 matrices. Lane l names the 16 bytes of row l % 8 of matrix l / 8.
__device__ inline void ldmatrix_x4(uint32_t (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row)));
}

__device__ inline void ldmatrix_x4_trans(uint32_t (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row)));
}

/// The same for two matrices, which the first 16 lanes name.
__device__ inline void ldmatrix_x2(uint32_t (&r)[2], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(r[0]), "=r"(r[1])
               : "r"(shared_address(row)));
}

__device__ inline void ldmatrix_x2_trans(uint32_t (&r)[2], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(r[0]), "=r"(r[1])
               : "r"(shared_address(row)));
}

}  // namespace qmill::ptx
