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

}  // namespace qmill::cuda
