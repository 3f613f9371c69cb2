// Bit operations that the compiler would otherwise spend two instructions on.
#pragma once

#include <cstdint>

namespace qmill::ptx {

/// (a & mask) | b.
__device__ inline uint32_t lop3_and_or(uint32_t a, uint32_t mask, uint32_t b) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
  return result;
}

/// The bits of `a` where `mask` is set, and those of `b` elsewhere.
__device__ inline uint32_t lop3_select(uint32_t a, uint32_t mask, uint32_t b) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xE2;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
  return result;
}

/// Forces the compiler to compute `value`, although nothing uses it. The instruction does nothing,
/// except for one arbitrary value, for which it sleeps for 0 ns.
__device__ inline void keep(uint32_t value) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.eq.u32 p, %0, 0x7FEDCBA9;\n@p nanosleep.u32 0;\n}" ::"r"(value));
}

}  // namespace qmill::ptx
