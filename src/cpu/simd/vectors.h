// Vectors in the notation that GCC and Clang share. Kernels use their operators, and take what has
// no operator from an instruction set's struct: `Portable`, `Avx2`, `Avx512` or `Neon`.
#pragma once

#include <cstdint>

namespace qmill::cpu {

template <class T, int Lanes>
struct VectorOf {
  using Type [[gnu::vector_size(4 * Lanes)]] = T;
};

/// As wide as the vectors of the instruction set `V`, whose lanes have four bytes.
template <class V>
using F32 = typename VectorOf<float, V::kLanes>::Type;
template <class V>
using I32 = typename VectorOf<int32_t, V::kLanes>::Type;
template <class V>
using U32 = typename VectorOf<uint32_t, V::kLanes>::Type;
template <class V>
using I8 = typename VectorOf<int8_t, V::kLanes>::Type;

/// How an instruction set multiplies bytes.
enum class ByteProducts : uint8_t {
  kPairs,  ///< `multiply_bytes` adds two products in 16 bits.
  /// `dot(codes, x)` adds, in each lane, the products of its bytes of every codes[q] with the four
  /// signed bytes of x[q]. The codes are unsigned.
  kUnsignedQuads,
  kSignedQuads,  ///< The same with signed codes.
};

/// Of `Portable` and `Avx2`.
inline constexpr int kLanes = 8;

using F32x8 = float __attribute__((vector_size(32)));
using I32x8 = int32_t __attribute__((vector_size(32)));
using U32x8 = uint32_t __attribute__((vector_size(32)));
using I8x32 = int8_t __attribute__((vector_size(32)));
using I16x16 = int16_t __attribute__((vector_size(32)));
using U16x16 = uint16_t __attribute__((vector_size(32)));

}  // namespace qmill::cpu
