// Warp-wide matrix instructions on signed bytes. Lane l is `group` l / 4 and `quad` l % 4, and a
// register holds the columns 4 quad to 4 quad + 3 of 16. D is laid out as for `mma_m16n8k16`.
//
//   A:  a[2 i + j] is row group + 8 j of the i-th 16 columns.
//   B:  b[i] is column group of the i-th 16 rows.
#pragma once

#include <cstdint>

#include "cuda/ptx/arch.cuh"

namespace qmill::ptx {

/// d = a * b + c, over K = 16 or 32 values.
template <int K>
__device__ inline void imma_m16n8(int (&d)[4], const uint32_t* a, const uint32_t* b, int c) {
  static_assert(K == 16 || K == 32);
  if constexpr (kTuring) {  // Its instruction takes one register of each operand.
    d[0] = d[1] = d[2] = d[3] = c;
#pragma unroll
    for (int i = 0; i < K / 8; ++i) {
      asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
          : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1])
          : "r"(a[i]), "r"(b[i / 2]));
    }
  } else if constexpr (K == 32) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%10, %10, %10, %10};"
        : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(c));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%7, %7, %7, %7};"
        : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(c));
  }
}

}  // namespace qmill::ptx
