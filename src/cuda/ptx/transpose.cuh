#pragma once

#include <cstdint>

namespace qmill::ptx {

/// Transposes an 8 x 8 matrix of 16-bit values. Lane l has row l / 4, columns 2 (l % 4) and the
/// next.
__device__ inline uint32_t movmatrix_trans(uint32_t pair) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

}  // namespace qmill::ptx
