// A warp's copy of contiguous bytes into shared memory, by the best means of each architecture: a
// TMA bulk copy, `cp.async`, or on Turing ordinary loads. Each copy completes a phase of a barrier.
#pragma once

#include "cuda/ptx/copy.cuh"

namespace qmill::ptx {

/// Called by one lane. A `fence_mbarrier_init` and a warp barrier must follow.
__device__ inline void warp_copy_init(Mbarrier* barrier) {
  if constexpr (!kTuring) mbarrier_init(barrier, kSm90 ? 1 : 32);
}

/// Starts to copy `bytes` that will not be read again. Addresses and size are multiples of 16.
__device__ inline void warp_copy(std::byte* destination, const std::byte* source, int bytes,
                                 Mbarrier* barrier, int lane) {
  constexpr int kWarpBytes = 16 * 32;
  if constexpr (kSm90) {
    if (elect_one()) {
      mbarrier_arrive_expect_tx(barrier, bytes);
      cp_async_bulk(destination, source, bytes, barrier, createpolicy_evict_first());
    }
  } else if constexpr (kTuring) {
    // The loads that a lane has in flight before it stores the first. They cover a 4-bit tile.
    constexpr int kLoads = 5;
#pragma unroll 1
    for (int first = 16 * lane; first < bytes; first += kLoads * kWarpBytes) {
      uint4 pieces[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (const int offset = first + i * kWarpBytes; offset < bytes)
          pieces[i] = __ldcs(reinterpret_cast<const uint4*>(source + offset));
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (const int offset = first + i * kWarpBytes; offset < bytes)
          *reinterpret_cast<uint4*>(destination + offset) = pieces[i];
      }
    }
  } else {
    for (int i = 16 * lane; i < bytes; i += kWarpBytes) cp_async(destination + i, source + i);
    cp_async_mbarrier_arrive(barrier);
  }
}

/// After this, each lane sees all of the copy.
__device__ inline void warp_copy_wait(Mbarrier* barrier, uint32_t parity) {
  if constexpr (kTuring) {
    __syncwarp();
  } else {
    mbarrier_wait(barrier, parity);
  }
}

}  // namespace qmill::ptx
