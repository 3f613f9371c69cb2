#pragma once

#include <cstdint>

namespace qmill::cuda {

/// A position in a ring of buffers, with the parity of the pass that it is on.
struct RingPosition {
  int stage = 0;
  uint32_t parity = 0;

  __device__ void advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

/// A value that is the same in every lane, in a form that the compiler knows to be.
__device__ inline int uniform(int value) { return __shfl_sync(0xFFFFFFFF, value, 0); }

__device__ inline int warp_index() { return uniform(threadIdx.x / 32); }

}  // namespace qmill::cuda
