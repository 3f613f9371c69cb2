#pragma once

#include "cuda/ptx/copy.cuh"

namespace qmill::ptx {

/// `cp_async` to a 32-bit shared address, whose source L2 evicts before anything else. Only for
/// Hopper.
///
/// Before CUDA 13.4, ptxas makes an illegal instruction of this if it can split the address into a
/// lane's part and a uniform part. So the address must derive from `opaque_address`.
__device__ inline void cp_async_evict_first(uint32_t destination, const void* source, bool valid) {
  if constexpr (kHopper) {
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(destination),
        "l"(source), "r"(valid ? 16 : 0), "l"(createpolicy_evict_first().bits)
        : "memory");
  }
}

/// The shared address of `pointer`, in a form that ptxas cannot take apart. The whole warp calls
/// it.
__device__ inline uint32_t opaque_address(const void* pointer) {
  return __shfl_sync(0xFFFFFFFF, shared_address(pointer), threadIdx.x % 32);
}

}  // namespace qmill::ptx
