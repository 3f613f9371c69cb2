// A low-rank adapter (LoRA) within the streaming kernel. The blocks that draw the first tickets,
// the *producers*, multiply the input by the adapter's first matrix, and wait for no other block.
// The others, the *readers*, stream their own weights and then multiply the producers' results by
// the second matrix.
//
// Each block increments one counter: a producer after writing its results, and a reader after
// reading them. No reader does so before the last producer, so the count shows when the results are
// complete. The last block wraps it to zero.
#pragma once

#include "cuda/layouts/words.cuh"
#include "cuda/matmul/stream_block.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/peak.cuh"
#include "cuda/tile/ticket.cuh"
#include "formats/tiled/layout.h"

namespace qmill::cuda::stream {

// A slab of F16 weights is stored as consecutive A operands of an mma.
constexpr int kOperandCols = 16;
constexpr int kOperandBytes = kSlabRows * kOperandCols * sizeof(half);
static_assert(tiled::Layout<Dense<Half>>::kShape.tile_bytes(1) ==
              tiled::kStepFragments * kOperandBytes);

/// The block's index in the launch, which is a ticket if there is an adapter. Every thread calls
/// this before it uses shared memory.
__device__ inline int claim_place(const AdapterTerm& adapter) {
  extern __shared__ __align__(128) std::byte shared[];
  if (adapter.producers == 0) return blockIdx.x;
  const int ticket = threadIdx.x == 0 ? draw_ticket(adapter.ticket_counter, gridDim.x) : 0;
  return share_ticket(ticket, *reinterpret_cast<int*>(shared));
}

/// The second matrix's part for one of the block's slabs.
__device__ inline const std::byte* adapter_slab(const Block& block, int slab) {
  return block.p.adapter.slabs + block.group(slab) * block.p.adapter.slab_bytes;
}

__device__ inline void prefetch_adapter(const Block& block, int warp, int lane) {
  const int bytes = ceil_div(block.p.adapter.rank, kOperandCols) * kOperandBytes;
#pragma unroll 1
  for (int slab = warp; slab < block.slabs; slab += kWarps) {
#pragma unroll 1
    for (int offset = 64 * lane; offset < bytes; offset += 64 * kLanes)
      ptx::prefetch_l2(adapter_slab(block, slab) + offset);
  }
}

/// Leaves each slab's term in `Block::adapter_sums`.
__device__ inline void multiply_adapter(const Block& block, int warp, int lane) {
  constexpr int kInFlight = 4;
  const AdapterTerm& adapter = block.p.adapter;
  const float* const reduced = adapter.reduced + min(lane / 4, block.tokens - 1) * adapter.rank;
  // The last warps have the shortest runs.
#pragma unroll 1
  for (int slab = kWarps - 1 - warp; slab < block.slabs; slab += kWarps) {
    float sums[4] = {};
#pragma unroll 1
    for (int first = 0; first < adapter.rank; first += kInFlight * kOperandCols) {
      Words<4> a[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (const int col = first + i * kOperandCols; col < adapter.rank)
          a[i] = Words<4>::load(adapter_slab(block, slab), col / kOperandCols * kLanes + lane);
      }
      while (first == 0 && ptx::ld_acquire(adapter.counter) < adapter.producers) {
      }
      float values[4 * kInFlight];
#pragma unroll
      for (int i = 0; i < 4 * kInFlight; ++i) {
        const int col = first + tiled::step_column(lane, i / 2, i % 2);
        values[i] = col < adapter.rank ? __ldcg(reduced + col) : 0;
      }
      Peak peak;
      peak.add(values);
      peak.reduce_over<4>();
      const auto pair = [&](int i) {
        return as_word(__floats2half2_rn(values[i] * peak.gain(), values[i + 1] * peak.gain()));
      };
      float products[4] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        ptx::mma_m16n8k16<half>(products, a[i].word, pair(4 * i), pair(4 * i + 2));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = __shfl_sync(kAllLanes, peak.scale(), 8 * (lane % 4) + 4 * (i % 2));
        sums[i] = fmaf(products[i], scale, sums[i]);
      }
    }
    block.put(block.adapter_sums(slab), sums, lane);
  }
}

/// Called by one thread, after a block barrier.
__device__ inline void count_producer(const AdapterTerm& adapter) {
  ptx::atom_inc_acq_rel(adapter.counter, gridDim.x - 1);
}
__device__ inline void count_reader(const AdapterTerm& adapter) {
  atomicInc(adapter.counter, gridDim.x - 1);
}

}  // namespace qmill::cuda::stream
