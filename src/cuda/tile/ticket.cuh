// Tickets, for kernels in which a block waits for other blocks.
//
// CUDA promises neither the order in which blocks start nor that all of them are resident at once.
// So such a block takes its work from a ticket and not from `blockIdx`, and waits only for the work
// of lower tickets. Whoever drew those is already running.
#pragma once

#include <cstdint>

#include "cuda/tile/warp.cuh"

namespace qmill::cuda {

/// The next of a launch's `count` tickets. The launch must draw them all, which returns `counter`
/// to zero. It is `DeviceContext::ticket_counter`, and may be used before `griddep_wait`, because
/// a block must have drawn its last ticket before any of its threads lets the next kernel start.
__device__ inline int draw_ticket(uint32_t* counter, unsigned count) {
  return static_cast<int>(atomicInc(counter, count - 1));
}

/// Gives thread 0's `ticket` to the whole block, through a word of shared memory that it borrows.
__device__ inline int share_ticket(int ticket, int& shared_word) {
  if (threadIdx.x == 0) shared_word = ticket;
  __syncthreads();
  ticket = uniform(shared_word);
  __syncthreads();  // The word is free again.
  return ticket;
}

}  // namespace qmill::cuda
