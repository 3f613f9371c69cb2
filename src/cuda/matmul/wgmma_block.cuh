// A wgmma block's place in the schedule, its shared memory, and the three threads that fill it.
#pragma once

#include "cuda/layouts/tables.cuh"
#include "cuda/matmul/panel_copy.cuh"
#include "cuda/matmul/tile_sums.cuh"
#include "cuda/matmul/wgmma.h"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/tile/ring.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda::wgmma_matmul {

using tiled::kLanes;
using tiled::kSlabRows;
using tiled::kTileSteps;

constexpr int kConsumerWarps = WgmmaPlan::kPanelSlabs;

/// A stage is full once its bytes have landed, and empty once each warp that reads it is done: for
/// activations, in every block of the cluster.
struct Barriers {
  ptx::Mbarrier full[WgmmaPlan::kMaxStages];
  ptx::Mbarrier empty[WgmmaPlan::kMaxStages];
};

/// What follows the stages in shared memory.
struct Control {
  Barriers activations;
  Barriers weights;
  Barriers pieces;
  /// Completes when the consumers have finished the piece in the same place of `queue`.
  ptx::Mbarrier results[WgmmaPlan::kMaxStages];
  Piece queue[WgmmaPlan::kMaxStages];  ///< An empty piece ends the list.
  int worker;                          ///< The cluster's index in the schedule, if `Block::claims`.
};
static_assert(sizeof(Control) <= WgmmaPlan::kControlBytes);

struct Block {
  __device__ Block(const WgmmaParams& params, std::byte* shared)
      : p(params),
        rank(blockIdx.x & (p.plan.cluster - 1)),
        activations(shared),
        weights(activations + p.plan.activation_stages * p.plan.activation_stage_bytes()),
        codebook{weights + p.plan.weight_stages * p.plan.weight_stage_bytes,
                 p.plan.codebook_copies},
        control(*reinterpret_cast<Control*>(codebook.entries + p.plan.codebook_bytes)) {}

  /// Calls `body` for each piece in the queue. Each consumer warp calls this as a whole, and so do
  /// the single threads that copy for the consumers.
  template <bool WholeWarp = false, class Body>
  __device__ __forceinline__ void for_each_piece(Body body) const {
#pragma unroll 1
    for (RingPosition ring;; ring.advance(WgmmaPlan::kMaxStages)) {
      ptx::mbarrier_wait(&control.pieces.full[ring.stage], ring.parity);
      const Piece& piece = control.queue[ring.stage];
      if ((WholeWarp ? uniform(piece.end) : piece.end) == 0) return;
      body(piece);
      ptx::mbarrier_arrive(&control.pieces.empty[ring.stage]);
    }
  }

  /// Waits until the activations are complete, and then lets the next kernel start. If that kernel
  /// is another launch of the same product, it thus need not wait itself. Every warp calls this
  /// before it blocks or works for long.
  __device__ void wait_for_input() const {
    if (!p.joins_previous) ptx::griddep_wait();
    ptx::griddep_launch_dependents();
  }

  /// The number of stages of the activations' ring that hold the results of `piece`: see
  /// wgmma_results.cuh.
  __device__ int lent_stages(const Piece& piece) const {
    return piece.end == p.weights.tiles ? p.result_stages : 0;
  }

  /// Whether this block finds the cluster's index in the schedule itself. If that takes a ticket,
  /// only the cluster's first block draws one.
  __device__ bool claims() const { return rank == 0 || p.ticket_counter == nullptr; }

  __device__ void initialize(int warp) const {
    // A warp initializes one barrier at a time, each in some 25 ns, so the warps share them out.
    if (ptx::elect_one()) {
      const int copiers = p.result_stages > 0 ? 3 : 2;
      if (warp < kConsumerWarps) {
#pragma unroll 1
        for (int stage = warp; stage < WgmmaPlan::kMaxStages; stage += kConsumerWarps) {
          ptx::mbarrier_init(&control.activations.full[stage], 1);
          ptx::mbarrier_init(&control.activations.empty[stage], kConsumerWarps * p.plan.cluster);
          ptx::mbarrier_init(&control.weights.full[stage], 1);
          ptx::mbarrier_init(&control.weights.empty[stage], kConsumerWarps);
          ptx::mbarrier_init(&control.pieces.full[stage], 1);
          ptx::mbarrier_init(&control.pieces.empty[stage], kConsumerWarps * kLanes + copiers);
          ptx::mbarrier_init(&control.results[stage], kConsumerWarps * kLanes);
        }
        ptx::fence_mbarrier_init();
      }
      // No thread lets the next kernel start before the work is claimed.
      if (warp == kConsumerWarps && claims()) control.worker = claim_worker(p, p.plan);
      // Such launches read what an earlier kernel wrote without a `griddep_wait`, which would have
      // invalidated L1. The fence does so instead.
      if (warp == kConsumerWarps + 1 && (p.joins_previous || p.groups.tiles != nullptr))
        __threadfence();
    }
    if (p.plan.cluster > 1) {
      ptx::cluster_sync();
    } else {
      __syncthreads();
    }
  }

  const WgmmaParams& p;
  int rank;
  std::byte* activations;
  std::byte* weights;
  SharedTable codebook;
  Control& control;
};

/// Computes the block's pieces ahead of the other warps, which the schedule's divisions would
/// delay.
__device__ inline void produce_pieces(const Block& block) {
  // With tickets every cluster has a piece, so its first block is still running here: it waits for
  // this block's consumers.
  const int worker =
      block.claims() ? block.control.worker : ptx::ld_cluster(&block.control.worker, 0);
  const Pieces pieces(block.p, block.p.plan, worker, TileSchedule::Order::kInStep);
  const int count = pieces.size();
  RingPosition ring;
#pragma unroll 1
  for (int i = 0; i <= count; ++i, ring.advance(WgmmaPlan::kMaxStages)) {
    Piece piece{};
    if (i < count) piece = pieces[i];
    if (ring.stage == 0 && ring.parity == 1) block.wait_for_input();
    ptx::mbarrier_wait(&block.control.pieces.empty[ring.stage], ring.parity ^ 1);
    block.control.queue[ring.stage] = piece;
    ptx::mbarrier_arrive(&block.control.pieces.full[ring.stage]);
  }
}

/// Slabs beyond the weight's end are not fetched; their sums are not stored.
///
/// Consumers always multiply whole tiles, since a branch between wgmmas would serialize them. The
/// steps that a short tile lacks meet activations of zero, so any finite weights will do. They
/// repeat the slab's first step.
__device__ inline void produce_weights(const Block& block) {
  const WgmmaPlan& plan = block.p.plan;
  Barriers& barriers = block.control.weights;
  // Blocks that share weight rows read them at the same time, so L2 may evict them first. That does
  // not hold for experts, whose tiles may lie anywhere in the schedule.
  const ptx::CachePolicy policy = block.p.groups.tiles == nullptr
                                      ? ptx::createpolicy_evict_first()
                                      : ptx::createpolicy_evict_normal();
  RingPosition ring;
  block.for_each_piece([&](const Piece& piece) {
    const WeightList::Part& part = block.p.weights.parts[piece.part];
    const int slabs = min(ceil_div(part.rows - piece.first_row, kSlabRows), kConsumerWarps);
    const int stage_steps = WgmmaPlan::weight_steps(part.shape);
    const int slab_pitch = part.shape.tile_bytes(stage_steps);
    const int slab_bytes = static_cast<int>(part.slab_bytes);
    const std::byte* const first_slab = part.slabs + piece.tokens.expert * block.p.expert_bytes +
                                        piece.first_row / kSlabRows * part.slab_bytes;
    const int tile_bytes = part.shape.tile_bytes();
    const int end = piece.end * tile_bytes;
#pragma unroll 1
    for (int offset = piece.begin * tile_bytes; offset < end; offset += slab_pitch) {
      ptx::Mbarrier* const full = &barriers.full[ring.stage];
      std::byte* const stage = block.weights + ring.stage * plan.weight_stage_bytes;
      if (ring.stage == 0 && ring.parity == 1) block.wait_for_input();
      ptx::mbarrier_wait(&barriers.empty[ring.stage], ring.parity ^ 1);
      ptx::mbarrier_arrive_expect_tx(full, slabs * slab_pitch);
      int filled = max(min(slab_bytes - offset, slab_pitch), 0);
      if (filled > 0) {
        copy_panel<kConsumerWarps>(stage, slab_pitch, first_slab + offset, slab_bytes, filled,
                                   slabs, full, policy);
      }
#pragma unroll 1
      for (; filled < slab_pitch; filled += part.shape.step_bytes) {
        copy_slabs(stage + filled, slab_pitch, first_slab + part.shape.header_bytes, slab_bytes,
                   part.shape.step_bytes, slabs, full, policy);
      }
      ring.advance(plan.weight_stages);
    }
  });
}

/// The blocks of a cluster take turns to fetch a TMA box of tokens and multicast it, up to the
/// piece's width. The rest of a stage holds garbage, whose sums are not stored.
template <int TileTokens>
__device__ inline void produce_activations(const Block& block) {
  constexpr int kSteps = WgmmaPlan::activation_steps(TileTokens);
  constexpr int kStepBytes = TileTokens * tiled::kStepCols * 2;
  const WgmmaPlan& plan = block.p.plan;
  Barriers& barriers = block.control.activations;
  const int box_bytes = plan.box_tokens * tiled::kStepCols * 2;
  RingPosition ring;
  ptx::prefetch_tensormap(&block.p.activations);
  block.for_each_piece([&](const Piece& piece) {
    const int turns = TileTokens == WgmmaPlan::kMaxTileTokens
                          ? ceil_div(piece.tokens.count, plan.turn_tokens())
                          : 1;
    block.wait_for_input();
#pragma unroll 1
    for (int step = piece.begin * kTileSteps; step < piece.end * kTileSteps; step += kSteps) {
      ptx::Mbarrier* const full = &barriers.full[ring.stage];
      ptx::mbarrier_wait(&barriers.empty[ring.stage], ring.parity ^ 1);
      ptx::mbarrier_arrive_expect_tx(full, kSteps * turns * plan.cluster * box_bytes);
#pragma unroll 1
      for (int turn = 0; turn < turns; ++turn) {
        const int box = turn * plan.cluster + block.rank;
        const int token = piece.tokens.first + box * plan.box_tokens;
#pragma unroll
        for (int i = 0; i < kSteps; ++i) {
          std::byte* const to =
              block.activations + (ring.stage * kSteps + i) * kStepBytes + box * box_bytes;
          const int column = (step + i) * tiled::kStepCols;
          if (plan.cluster > 1) {
            ptx::cp_async_bulk_tensor_multicast(to, &block.p.activations, column, token, full,
                                                0b11);
          } else {
            ptx::cp_async_bulk_tensor(to, &block.p.activations, column, token, full);
          }
        }
      }
      ring.advance(plan.activation_stages);
    }
#pragma unroll 1
    for (int i = 0; i < block.lent_stages(piece); ++i, ring.advance(plan.activation_stages)) {
      ptx::mbarrier_wait(&barriers.empty[ring.stage], ring.parity ^ 1);
      ptx::mbarrier_arrive(&barriers.full[ring.stage]);
    }
  });
  // The block must not exit while the other block of its cluster may still arrive at these
  // barriers.
#pragma unroll 1
  for (int i = 0; plan.cluster > 1 && i < plan.activation_stages; ++i) {
    ptx::mbarrier_wait(&barriers.empty[ring.stage], ring.parity ^ 1);
    ring.advance(plan.activation_stages);
  }
  // The next kernel waits only for this one, so this one must not end before the previous one.
  ptx::griddep_wait();
}

}  // namespace qmill::cuda::wgmma_matmul
