// What the lanes of a warp compute together. Every lane makes each call, and gets the result.
#pragma once

#include <cstdint>

#include "cuda/ptx/redux.cuh"

namespace qmill::cuda {

inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

/// Returns `value`, which must be the same in every lane, so that the compiler knows it to be
/// warp-uniform.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ inline int warp_index() { return uniform(threadIdx.x / 32); }

/// The sum over each group of `Lanes` neighbouring lanes.
template <int Lanes = 32, class T>
__device__ inline T warp_sum(T value) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

__device__ inline uint64_t warp_max(uint64_t value) {
  const auto own_high = static_cast<uint32_t>(value >> 32);
  const uint32_t high = ptx::redux_max(own_high);
  const uint32_t low = ptx::redux_max(own_high == high ? static_cast<uint32_t>(value) : 0);
  return uint64_t{high} << 32 | low;
}

}  // namespace qmill::cuda
