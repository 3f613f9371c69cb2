#pragma once

#include <cstdint>

#include "cuda/ptx/copy.cuh"

namespace qmill::cuda {

/// Prefetches an array into L2, with all threads of a block.
__device__ inline void prefetch_floats(const float* values, int count) {
  constexpr int kLineFloats = 32;
#pragma unroll 1
  for (int i = kLineFloats * threadIdx.x; i < count; i += kLineFloats * blockDim.x)
    ptx::prefetch_l2(values + i);
}

}  // namespace qmill::cuda
