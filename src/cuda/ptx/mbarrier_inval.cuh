#pragma once

#include "cuda/ptx/sync.cuh"

namespace qmill::ptx {

/// Ends a barrier's life, so that its memory may be initialized again.
__device__ inline void mbarrier_inval(Mbarrier* barrier) {
  if constexpr (kSm90)
    asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

}  // namespace qmill::ptx
