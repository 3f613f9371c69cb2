// Vectors of 32 bytes, in the notation that GCC and Clang share. Kernels use their operators, and
// take what has no operator from an instruction set's struct: `Portable` or `Avx2`.
#pragma once

#include <cstdint>

namespace qmill::cpu {

inline constexpr int kLanes = 8;

using F32x8 = float __attribute__((vector_size(32)));
using I32x8 = int32_t __attribute__((vector_size(32)));
using U32x8 = uint32_t __attribute__((vector_size(32)));
using I8x32 = int8_t __attribute__((vector_size(32)));
using I16x16 = int16_t __attribute__((vector_size(32)));
using U16x16 = uint16_t __attribute__((vector_size(32)));

}  // namespace qmill::cpu
