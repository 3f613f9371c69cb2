// Asynchronous copies between global and shared memory, and prefetches.
#pragma once

#include <cuda.h>

#include "cuda/ptx/sync.cuh"

// The state space of a bulk copy's destination in this block. For `shared::cluster`, ptxas gives
// sm_120 a call to a driver routine that handles other blocks' memory. CUDA 12.8 brought that
// architecture and `shared::cta` together.
#if CUDA_VERSION >= 12080
#define QMILL_OWN_SHARED ".shared::cta"
#else
#define QMILL_OWN_SHARED ".shared::cluster"
#endif

namespace qmill::ptx {

/// Copies 16 bytes, or writes 16 zeros without reading `source` if not `valid`. On Turing they pass
/// through registers and land at once, which leaves nothing to commit or to wait for.
__device__ inline void cp_async(void* destination, const void* source, bool valid = true) {
  if constexpr (kTuring) {
    uint4 bytes = {};
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n"
        "@p ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4];\n}"
        : "+r"(bytes.x), "+r"(bytes.y), "+r"(bytes.z), "+r"(bytes.w)
        : "l"(source), "r"(int{valid})
        : "memory");
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(destination)),
                 "r"(bytes.x), "r"(bytes.y), "r"(bytes.z), "r"(bytes.w)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(destination)),
                 "l"(source), "r"(valid ? 16 : 0)
                 : "memory");
  }
}

__device__ inline void cp_async_commit() {
  if constexpr (!kTuring) asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits until at most `Pending` of this thread's committed groups are unfinished.
template <int Pending>
__device__ inline void cp_async_wait() {
  if constexpr (!kTuring) asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Waits for all of this thread's copies, committed or not.
__device__ inline void cp_async_wait_all() {
  if constexpr (!kTuring) asm volatile("cp.async.wait_all;" ::: "memory");
}

/// Arrives at `barrier` once this thread's `cp_async` copies have landed.
__device__ inline void cp_async_mbarrier_arrive(Mbarrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

/// An L2 policy: whether what a copy reads is worth keeping.
struct CachePolicy {
  uint64_t bits;
};

__device__ inline CachePolicy createpolicy_evict_first() {
  uint64_t bits;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(bits));
  return {bits};
}

__device__ inline CachePolicy createpolicy_evict_normal() {
  uint64_t bits;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(bits));
  return {bits};
}

/// Copies `bytes` and counts them at `barrier`. Addresses and size are multiples of 16.
__device__ inline void cp_async_bulk(void* destination, const void* source, uint32_t bytes,
                                     Mbarrier* barrier, CachePolicy policy) {
  if constexpr (kSm90) {
    asm volatile("cp.async.bulk" QMILL_OWN_SHARED
                 ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(destination)),
                 "l"(source), "r"(bytes), "r"(shared_address(barrier)), "l"(policy.bits)
                 : "memory");
  }
}

/// Copies the box of a 2-D tensor whose corner is (`column`, `row`).
__device__ inline void cp_async_bulk_tensor(void* destination, const CUtensorMap* map, int column,
                                            int row, Mbarrier* barrier) {
  if constexpr (kSm90) {
    asm volatile("cp.async.bulk.tensor.2d" QMILL_OWN_SHARED
                 ".global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(destination)),
                 "l"(map), "r"(column), "r"(row), "r"(shared_address(barrier))
                 : "memory");
  }
}

/// The same, into the same place and barrier of each block of the cluster in the mask `blocks`.
__device__ inline void cp_async_bulk_tensor_multicast(void* destination, const CUtensorMap* map,
                                                      int column, int row, Mbarrier* barrier,
                                                      uint16_t blocks) {
  if constexpr (kHopper) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(destination)),
        "l"(map), "r"(column), "r"(row), "r"(shared_address(barrier)), "h"(blocks)
        : "memory");
  }
}

/// Copies the box of a 4-D tensor that starts at `corner`, whose first axis is the contiguous one.
__device__ inline void cp_async_bulk_tensor(void* destination, const CUtensorMap* map, int4 corner,
                                            Mbarrier* barrier) {
  if constexpr (kSm90) {
    asm volatile("cp.async.bulk.tensor.4d" QMILL_OWN_SHARED
                 ".global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(destination)),
                 "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w),
                 "r"(shared_address(barrier))
                 : "memory");
  }
}

/// Makes this thread's writes to shared memory visible to TMA and wgmma, after the next barrier.
__device__ inline void fence_proxy_async() {
  if constexpr (kSm90) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Starts to copy `source` to the box whose corner is (`column`, `row`), as far as that lies inside
/// the tensor.
__device__ inline void cp_async_bulk_tensor_store(const CUtensorMap* map, int column, int row,
                                                  const void* source) {
  if constexpr (kSm90) {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
        "cp.async.bulk.commit_group;" ::"l"(map),
        "r"(column), "r"(row), "r"(shared_address(source))
        : "memory");
  }
}

/// Waits until this thread's stores have read their sources.
__device__ inline void cp_async_bulk_wait_read() {
  if constexpr (kSm90) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ inline void prefetch_tensormap(const CUtensorMap* map) {
  if constexpr (kSm90) asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

/// These two prefetch the cache line that holds `address`.
__device__ inline void prefetch_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

__device__ inline void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Prefetches `bytes` into L2. Address and size are multiples of 16.
__device__ inline void cp_async_bulk_prefetch_l2(const void* source, uint32_t bytes) {
  if constexpr (kSm90) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
  }
}

}  // namespace qmill::ptx

#undef QMILL_OWN_SHARED
