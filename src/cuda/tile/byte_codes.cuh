// Rounds values to the operands of 8-bit tensor cores.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

namespace qmill::cuda {

/// Multiplies by Sylvester's Hadamard matrix, whose entries are 1 and -1.
template <int N>
__device__ __forceinline__ void hadamard(float (&values)[N]) {
#pragma unroll
  for (int distance = 1; distance < N; distance *= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if ((i & distance) != 0) continue;
      const float first = values[i], second = values[i + distance];
      values[i] = first + second;
      values[i + distance] = first - second;
    }
  }
}

/// Four values times `gain`, which must leave them within [-127, 127].
__device__ __forceinline__ uint32_t to_int8(const float* values, float gain) {
  // The lowest bit of a float of this size is worth 1, so the sum's low byte is the rounded
  // product.
  const auto code = [&](int i) { return __float_as_uint(fmaf(values[i], gain, 0x1.8p23F)); };
  return __byte_perm(__byte_perm(code(0), code(1), 0x40), __byte_perm(code(2), code(3), 0x40),
                     0x5410);
}

__device__ __forceinline__ uint32_t to_e4m3(const float* values, float gain) {
  return __nv_fp8x4_e4m3(
             float4{values[0] * gain, values[1] * gain, values[2] * gain, values[3] * gain})
      .__x;
}

}  // namespace qmill::cuda
