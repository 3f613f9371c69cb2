// What the blocks of the mixture kernel share in global memory, and its warps in shared memory.
#pragma once

#include "cuda/experts/mixture.h"
#include "cuda/matmul/tile_product.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/tile/ring.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda::mixture {

using tiled::kLanes;
using tiled::kSlabRows;
using tiled::kTileCols;

constexpr int kGroupSlots = MixturePlan::kGroupSlots;

// The warps of a block that multiplies, in order.
constexpr int kConsumerWarps = MixturePlan::kPanelSlabs;
constexpr int kStagerWarps = kGroupSlots;
constexpr int kProducerWarp = kConsumerWarps + kStagerWarps;
constexpr int kReporterWarp = kProducerWarp + 1;
constexpr int kThreads = (kReporterWarp + 1) * kLanes;

constexpr int kGateUp = 0, kDown = 1, kNoProduct = 2;

/// The context's counters, as this kernel uses them. Each that is polled has a line of its own.
struct Counters {
  alignas(128) uint32_t routed_tokens;
  alignas(128) uint32_t groups;
  alignas(128) uint32_t drawn_items;
  /// What the sum waits for: one for each token's weights, and one for each item of `down`.
  alignas(128) uint32_t terms;
  alignas(128) uint32_t leaving_workers;
  uint32_t slots_of_expert[kMaxExperts];
};
static_assert(sizeof(Counters) <= DeviceContext::kCounters * sizeof(uint32_t));

/// Adds one, after the writes of this thread and of those that it has met at a barrier.
__device__ inline void count_up(uint32_t* counter) { ptx::atom_inc_acq_rel(counter, ~0U); }

__device__ inline void wait_for_count(const uint32_t* counter, uint32_t count) {
  while (ptx::ld_acquire(counter) < count) {
  }
}

struct Item {
  int product;  ///< `kNoProduct` ends a block's list.
  int group;
  int first_row;
  SlotGroup slots;
};

/// The activations of an item, apart from their values and the scales of their tiles.
struct alignas(8) Columns {
  int slots[kGroupSlots];      ///< Negative where the group has none.
  float factors[kGroupSlots];  ///< The norm's.
};

struct Control {
  static constexpr int kItems = 4;

  ptx::Mbarrier full[MixturePlan::kStages];  ///< Of the ring of weights.
  ptx::Mbarrier empty[MixturePlan::kStages];
  /// The steps of each item in the queue, in order.
  ptx::Mbarrier described[kItems];
  ptx::Mbarrier staged[kItems];
  ptx::Mbarrier multiplied[kItems];
  ptx::Mbarrier reported[kItems];
  Item queue[kItems];
  Columns columns[2];  ///< Items take the two buffers of activations in turn.
  int ticket;
  int share;  ///< Which part of the sum is this block's.
};
static_assert(sizeof(Control) <= MixturePlan::kControlBytes);

struct Block {
  __device__ Block(const MixtureParams& params, std::byte* shared_memory)
      : p(params),
        plan(p.plan),
        shared(shared_memory),
        control(*reinterpret_cast<Control*>(shared + plan.shared.control)) {}

  __device__ Counters& counters() const { return *reinterpret_cast<Counters*>(p.counters); }

  __device__ std::byte* tile(int stage, int slab) const {
    return shared + (stage * kConsumerWarps + slab) * plan.tile_pitch;
  }
  __device__ half* activations(int buffer, int column) const {
    return reinterpret_cast<half*>(shared + plan.shared.activations +
                                   (buffer * kGroupSlots + column) * plan.row_pitch);
  }
  /// One for each slot.
  __device__ float* tile_scales(int buffer, int tile) const {
    return reinterpret_cast<float*>(shared + plan.shared.tile_scales) +
           (2 * tile + buffer) * kGroupSlots;
  }
  __device__ WeightTables tables() const {
    return {shared + plan.shared.tables, plan.table_copies};
  }

  /// Calls `role.run(item, place)` for each item that the producer puts in the queue.
  template <class Role>
  __device__ __forceinline__ void for_each_item(Role role) const {
#pragma unroll 1
    for (RingPosition place;; place.advance(Control::kItems)) {
      ptx::mbarrier_wait(&control.described[place.stage], place.parity);
      const Item& item = control.queue[place.stage];
      if (item.product == kNoProduct) return;
      role.run(item, place);
    }
  }

  const MixtureParams& p;
  const MixturePlan& plan;
  std::byte* shared;
  Control& control;
};

}  // namespace qmill::cuda::mixture
