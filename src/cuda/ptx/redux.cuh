// Reductions of 32-bit integers over a whole warp. Every lane gets the result.
#pragma once

#include <cstdint>

namespace qmill::ptx {

/// The fallback for Turing, which has no `redux` instruction.
template <class T, class Combine>
__device__ inline T reduce_by_shuffles(T value, Combine combine) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(0xFFFFFFFF, value, distance));
  return value;
}

/// T is `int` or `uint32_t`.
template <class T>
__device__ inline T redux_add(T value) {
#if defined(__CUDA_ARCH__) && \
    __CUDA_ARCH__ >= 800  // Turing's headers do not declare the intrinsic.
  return __reduce_add_sync(0xFFFFFFFF, value);
#else
  return reduce_by_shuffles(value, [](T a, T b) { return a + b; });
#endif
}

__device__ inline uint32_t redux_max(uint32_t value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  return __reduce_max_sync(0xFFFFFFFF, value);
#else
  return reduce_by_shuffles(value, [](uint32_t a, uint32_t b) { return max(a, b); });
#endif
}

}  // namespace qmill::ptx
