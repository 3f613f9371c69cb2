#pragma once

#include <cstdint>

#include "cuda/ptx/copy.cuh"

namespace qmill::cuda {

/// A block's threads ask L2 for an array.
__device__ inline void prefetch_floats(const float* values, int count) {
  constexpr int kLineFloats = 32;
#pragma unroll 1
  for (int i = kLineFloats * threadIdx.x; i < count; i += kLineFloats * blockDim.x)
    ptx::prefetch_l2(values + i);
}

}  // namespace qmill::cuda
