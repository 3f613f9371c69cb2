// What the plans of the streaming and matrix-vector kernels share. A block gives each warp a *run*
// of consecutive weight tiles, which pass through the warp's *ring* buffer in shared memory. Each
// *slot* of a ring holds one tile.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "plan/device_info.h"
#include "plan/matmul_shape.h"

namespace qmill {

/// A block's rings, and the lookup tables beside them.
struct Rings {
  static constexpr int kWarps = 16;
  static constexpr int kBarrierBytes = 8;  ///< The size of a slot's mbarrier.
  /// One slot is refilled while the other is multiplied.
  static constexpr int kMinSlots = 2;
  /// More slots gain nothing, and their reads delay the activations.
  static constexpr int kMaxSlots = 4;

  int tiles;  ///< The tiles of the whole block.
  int warps;  ///< The number of warps that have a run.
  int run_tiles;
  int slots;
  int slot_bytes;
  int table_copies;
  int table_bytes;  ///< The size of all copies of the tables.

  constexpr int bytes() const { return warps * slots * slot_bytes; }
  constexpr bool hold_whole_runs() const { return slots == run_tiles; }

  /// The tiles that each warp prefetches into L2 beyond its slots, to keep memory busy from the
  /// arrival of the activations until the first slots come free.
  int ahead_tiles() const;

  /// The number of tiles that a warp multiplies before it lets the next kernel start (PDL), or 0 to
  /// let it start at once. The next kernel's first reads then keep memory busy while this one ends.
  /// It applies if this kernel does not prefetch for the next. Its `blocks` blocks share `slabs`
  /// slabs.
  int hold_tiles(int64_t slabs, int64_t blocks) const;
};

/// The largest tile of any of the weights.
int largest_tile_bytes(std::span<const Weight> weights);

/// The bytes that a block must have in flight to get its share of the memory's bandwidth.
int wanted_ring_bytes(const DeviceInfo& device);

/// Fits as many warps and slots for `tiles` tiles as possible into `room` bytes. Returns nothing if
/// not even one warp fits.
std::optional<Rings> fit_rings(std::span<const Weight> weights, int64_t tiles, int slot_bytes,
                               int64_t room, int most_slots, const DeviceInfo& device);

/// What a candidate's blocks do besides passing tiles through their rings.
struct BlockWork {
  int64_t blocks;            ///< The number of blocks that have work.
  int64_t activation_bytes;  ///< The activations that each block stages.
  int64_t readers = 1;       ///< How many blocks read each tile.
  int octets = 1;            ///< The mmas that each fragment of weights takes part in.
  bool leaves_room = false;  ///< Whether the next kernel fits beside a block.
};

/// A kernel's estimated time on an H100. Only the differences between candidates are meaningful.
double estimate_ns(const MatmulShape& shape, const Rings& rings, const BlockWork& work,
                   const DeviceInfo& device);

/// The time in which memory delivers the weights once.
double reading_ns(const MatmulShape& shape, const DeviceInfo& device);

/// The cheapest of the plans that it is offered.
template <class Plan>
class Cheapest {
 public:
  void offer(const Plan& plan, double ns) {
    if (plan_ && ns >= ns_) return;
    plan_ = plan;
    ns_ = ns;
  }

  const std::optional<Plan>& plan() const { return plan_; }
  double ns() const { return ns_; }

 private:
  std::optional<Plan> plan_;
  double ns_ = 0;
};

}  // namespace qmill
