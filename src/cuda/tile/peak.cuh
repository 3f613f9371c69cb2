#pragma once

#include <cstdint>

#include "cuda/tile/warp.cuh"

namespace qmill::cuda {

/// The largest magnitude among some values, and the power of two that brings them into fp16.
struct Peak {
  uint32_t bits = 0;  ///< Non-negative floats order as their bits do.

  template <int N>
  __device__ void add(const float (&values)[N]) {
    float peak = __uint_as_float(bits);
#pragma unroll
    for (const float value : values) peak = fmaxf(peak, fabsf(value));
    bits = __float_as_uint(peak);
  }

  __device__ void reduce_over_warp() { bits = ptx::redux_max(bits); }

  /// Takes the maximum over each group of `Lanes` neighbouring lanes.
  template <int Lanes>
  __device__ void reduce_over() {
#pragma unroll
    for (int distance = 1; distance < Lanes; distance *= 2)
      bits = max(bits, __shfl_xor_sync(kAllLanes, bits, distance));
  }

  /// The power of two that takes the peak into [2^14, 2^15).
  __device__ float gain() const { return __uint_as_float((2 * 127 + 14 - exponent()) << 23); }

  /// The inverse of `gain`.
  __device__ float scale() const { return __uint_as_float((exponent() - 14) << 23); }

 private:
  /// The peak's biased exponent, with a floor that keeps `gain` and `scale` normal numbers.
  __device__ uint32_t exponent() const { return max(bits >> 23, 15U); }
};

}  // namespace qmill::cuda
