// Arithmetic on registers that hold two fp16 values, kept as plain words between bit operations.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "base/float16.h"

namespace qmill::cuda {

__device__ inline half2 as_half2(uint32_t word) { return *reinterpret_cast<half2*>(&word); }
__device__ inline uint32_t as_word(half2 pair) { return *reinterpret_cast<uint32_t*>(&pair); }

/// The word whose halves are these two values.
consteval uint32_t half2_bits(float low, float high) {
  return Half::from_float(low).bits | uint32_t{Half::from_float(high).bits} << 16;
}

/// `bits` in both halves of a word.
constexpr uint32_t in_both_halves(uint32_t bits) { return bits * 0x10001U; }

/// One half in both places. Free: fp16x2 instructions can select an operand's half.
__device__ inline half2 broadcast(half2 pair, int high) {
  return high != 0 ? __high2half2(pair) : __low2half2(pair);
}

}  // namespace qmill::cuda
