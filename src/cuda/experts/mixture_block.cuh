// The state of the mixture kernel: the counters that its blocks share in global memory, and the
// layout of a block's shared memory.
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

// The roles of a worker block's warps, in warp order. mixture_items.cuh describes them.
constexpr int kConsumerWarps = MixturePlan::kPanelSlabs;
constexpr int kStagerWarps = kGroupSlots;
constexpr int kProducerWarp = kConsumerWarps + kStagerWarps;
constexpr int kReporterWarp = kProducerWarp + 1;
constexpr int kThreads = (kReporterWarp + 1) * kLanes;

constexpr int kGateUp = 0, kDown = 1, kNoProduct = 2;

/// The context's counters, as this kernel uses them. Each counter that blocks poll has a cache line
/// of its own.
struct Counters {
  alignas(128) uint32_t routed_tokens;
  alignas(128) uint32_t groups;
  alignas(128) uint32_t drawn_items;
  /// Counts the finished inputs of the weighted sum: one for each token's routing weights, and one
  /// for each item of `down`.
  alignas(128) uint32_t terms;
  alignas(128) uint32_t leaving_workers;
  uint32_t slots_of_expert[kMaxExperts];
};
static_assert(sizeof(Counters) <= DeviceContext::kCounters * sizeof(uint32_t));

/// Increments `counter` with release semantics. That publishes the earlier writes of this thread,
/// and of the threads that it has synchronized with at a barrier.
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

/// Describes the eight columns of an item's mma, each of which holds one slot's activations.
struct alignas(8) Columns {
  int slots[kGroupSlots];      ///< The slot in each column, or -1 for an unused column.
  float factors[kGroupSlots];  ///< The RMS norm's factor for each column.
};

struct Control {
  static constexpr int kItems = 4;

  /// `full` and `empty` guard the stages of the ring of weights.
  ptx::Mbarrier full[MixturePlan::kStages];
  ptx::Mbarrier empty[MixturePlan::kStages];
  /// Each item in the queue passes these four barriers in order.
  ptx::Mbarrier described[kItems];
  ptx::Mbarrier staged[kItems];
  ptx::Mbarrier multiplied[kItems];
  ptx::Mbarrier reported[kItems];
  Item queue[kItems];
  Columns columns[2];  ///< Items take the two buffers of activations in turn.
  int ticket;
  int share;  ///< The index of this block's share of the weighted sum.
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
  /// The scales of one tile of activations, one for each column.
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
