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

/// This thread's warp, in a form that the compiler knows to be the same in every lane.
__device__ inline int warp_index() { return __shfl_sync(0xFFFFFFFF, threadIdx.x / 32, 0); }

}  // namespace qmill::cuda
