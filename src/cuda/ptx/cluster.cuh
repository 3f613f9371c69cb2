// Barriers among the blocks of a cluster, and passing values between them without a fence.
#pragma once

#include "cuda/ptx/sync.cuh"

namespace qmill::ptx {

/// A barrier for every thread of the cluster.
__device__ inline void cluster_sync() {
  if constexpr (kSm90) asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

/// The two halves of a cluster barrier. The relaxed arrival orders only what a preceding
/// `fence_mbarrier_init` covers.
__device__ inline void cluster_arrive_relaxed() {
  if constexpr (kSm90) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ inline void cluster_wait() {
  if constexpr (kSm90) asm volatile("barrier.cluster.wait;" ::: "memory");
}

/// Maps `place`, in this block's shared memory, to the same address in block `rank`.
__device__ inline uint32_t mapa(const void* place, uint32_t rank) {
  uint32_t address = 0;
  if constexpr (kSm90)
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(place)), "r"(rank));
  return address;
}

/// Loads the value that block `rank` has at `place` in its shared memory.
__device__ inline int ld_cluster(const int* place, uint32_t rank) {
  int value = 0;
  if constexpr (kSm90)
    asm volatile("ld.shared::cluster.s32 %0, [%1];"
                 : "=r"(value)
                 : "r"(mapa(place, rank))
                 : "memory");
  return value;
}

/// Arrives at the same barrier in block `rank`.
__device__ inline void mbarrier_arrive_cluster(Mbarrier* barrier, uint32_t rank) {
  if constexpr (kSm90) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(mapa(barrier, rank))
                 : "memory");
  }
}

/// These store `value` at the same place in block `rank`, and count its bytes at that block's
/// `barrier`.
__device__ inline void st_async(double* place, double value, Mbarrier* barrier, uint32_t rank) {
  if constexpr (kSm90) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f64 [%0], %1, [%2];" ::"r"(
                     mapa(place, rank)),
                 "d"(value), "r"(mapa(barrier, rank))
                 : "memory");
  }
}

__device__ inline void st_async(float4* place, float4 value, Mbarrier* barrier, uint32_t rank) {
  if constexpr (kSm90) {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
        "[%5];" ::"r"(mapa(place, rank)),
        "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(mapa(barrier, rank))
        : "memory");
  }
}

}  // namespace qmill::ptx
