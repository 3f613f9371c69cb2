// What blocks need to share the tiles of a 4-D tensor within a cluster.
#pragma once

#include <cuda.h>

#include "cuda/ptx/sync.cuh"

namespace qmill::ptx {

/// Copies the box of a 4-D tensor that starts at `corner`, whose first axis is the contiguous one,
/// to the same place and barrier of each block of the cluster in the mask `blocks`.
__device__ inline void cp_async_bulk_tensor_multicast(void* destination, const CUtensorMap* map,
                                                      int4 corner, Mbarrier* barrier,
                                                      uint16_t blocks) {
  if constexpr (kHopper) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(
            shared_address(destination)),
        "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w),
        "r"(shared_address(barrier)), "h"(blocks)
        : "memory");
  }
}

/// Each lane below `blocks` arrives at the same barrier in the block of its own number, without a
/// branch.
__device__ inline void mbarrier_arrive_in_blocks(Mbarrier* barrier, uint32_t blocks) {
  if constexpr (kHopper) {
    asm volatile(
        "{\n.reg .pred p;\n.reg .b32 address;\nsetp.lt.u32 p, %1, %2;\n"
        "mapa.shared::cluster.u32 address, %0, %1;\n"
        "@p mbarrier.arrive.shared::cluster.b64 _, [address];\n}" ::"r"(shared_address(barrier)),
        "r"(threadIdx.x % 32), "r"(blocks)
        : "memory");
  }
}

}  // namespace qmill::ptx
