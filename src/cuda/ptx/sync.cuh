// Ordering among warps, blocks and kernels.
#pragma once

#include "cuda/ptx/arch.cuh"

namespace qmill::ptx {

/// Lets the next kernel on the stream start, once every block of this one has said so.
__device__ inline void griddep_launch_dependents() {
  if constexpr (kSm90) asm volatile("griddepcontrol.launch_dependents;");
}

/// Waits until the kernel before this one has ended and its writes are visible.
__device__ inline void griddep_wait() {
  if constexpr (kSm90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

/// A barrier for `threads` threads, in whole warps. `id` is 1 to 15; `__syncthreads` has 0.
__device__ inline void bar_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ inline void bar_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ inline uint32_t ld_acquire(const uint32_t* word) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

__device__ inline void st_release(uint32_t* word, uint32_t value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

/// Increments `word`, wrapping from `last` to 0, and returns its old value.
__device__ inline uint32_t atom_inc_acq_rel(uint32_t* word, uint32_t last) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(word), "r"(last)
               : "memory");
  return before;
}

/// True in one lane of a converged warp.
__device__ inline bool elect_one() {
  if constexpr (kSm90) {
    uint32_t elected;
    asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}"
                 : "=r"(elected));
    return elected != 0;
  } else {
    return threadIdx.x % 32 == 0;
  }
}

/// A barrier in shared memory that counts arrivals and copied bytes. It flips between two phases:
/// the n-th completion, from 0, is awaited with parity n % 2. Parity 1 passes on a new barrier.
/// Turing has none, and code that uses one there does not assemble.
struct alignas(8) Mbarrier {
  uint64_t state;
};

__device__ inline void mbarrier_init(Mbarrier* barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
}

/// Makes new barriers visible to TMA and to the cluster. A block barrier must follow.
__device__ inline void fence_mbarrier_init() {
  if constexpr (kSm90) asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void mbarrier_arrive(Mbarrier* barrier) {
  asm volatile(
      "{\n.reg .b64 t;\nmbarrier.arrive.shared.b64 t, [%0];\n}" ::"r"(shared_address(barrier))
      : "memory");
}

/// Arrives, and makes the phase wait for `bytes` of bulk copies as well.
__device__ inline void mbarrier_arrive_expect_tx(Mbarrier* barrier, uint32_t bytes) {
  if constexpr (kSm90) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
                 "r"(bytes)
                 : "memory");
  }
}

__device__ inline void mbarrier_wait(Mbarrier* barrier, uint32_t parity) {
  if constexpr (kSm90) {
    asm volatile(
        "{\n.reg .pred p;\nAGAIN:\nmbarrier.try_wait.parity.shared.b64 p, [%0], %1;\n"
        "@!p bra AGAIN;\n}" ::"r"(shared_address(barrier)),
        "r"(parity)
        : "memory");
  } else {
    asm volatile(
        "{\n.reg .pred p;\nAGAIN:\nmbarrier.test_wait.parity.shared.b64 p, [%0], %1;\n"
        "@!p bra AGAIN;\n}" ::"r"(shared_address(barrier)),
        "r"(parity)
        : "memory");
  }
}

}  // namespace qmill::ptx
