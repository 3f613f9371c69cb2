#pragma once

#include "cuda/ptx/sync.cuh"

namespace qmill::ptx {

/// Sleeps until the barrier's phase is complete, or for about `nanoseconds`, and returns whether
/// the phase is complete. Before sm_90 it returns true at once.
__device__ inline bool mbarrier_try_wait(Mbarrier* barrier, uint32_t parity, uint32_t nanoseconds) {
  uint32_t complete = 1;
  if constexpr (kSm90) {
    asm volatile(
        "{\n.reg .pred p;\nmbarrier.try_wait.parity.shared.b64 p, [%1], %2, %3;\n"
        "selp.u32 %0, 1, 0, p;\n}"
        : "=r"(complete)
        : "r"(shared_address(barrier)), "r"(parity), "r"(nanoseconds)
        : "memory");
  }
  return complete != 0;
}

}  // namespace qmill::ptx
