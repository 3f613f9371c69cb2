// What the plans of the kernels for few tokens share. Their blocks give each warp a *run* of tiles,
// which passes through a *ring* of slots in shared memory.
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
  static constexpr int kBarrierBytes = 8;  ///< For each slot.
  /// One is refilled while the other is multiplied.
  static constexpr int kMinSlots = 2;
  /// More gain nothing, and their reads delay the activations.
  static constexpr int kMaxSlots = 4;

  int tiles;  ///< Of the block.
  int warps;  ///< Those that have a run.
  int run_tiles;
  int slots;
  int slot_bytes;
  int table_copies;
  int table_bytes;  ///< Of all copies.

  constexpr int bytes() const { return warps * slots * slot_bytes; }
  constexpr bool hold_whole_runs() const { return slots == run_tiles; }

  /// The tiles that each warp prefetches into L2 beyond its slots, to keep memory busy from the
  /// arrival of the activations until the first slots come free.
  int ahead_tiles() const;

  /// The tiles after which a warp lets the next kernel start (PDL), if nothing else fills the gap
  /// at this kernel's end. That kernel's first reads then do. 0 is at once.
  int hold_tiles() const;
};

/// The largest tile of any of the weights.
int largest_tile_bytes(std::span<const Weight> weights);

/// The bytes that a block must have in flight to get its share of the memory's bandwidth.
int wanted_ring_bytes(const DeviceInfo& device);

/// Fits as many warps and slots for `tiles` tiles as it can into `room` bytes. None if no warp
/// fits.
std::optional<Rings> fit_rings(std::span<const Weight> weights, int64_t tiles, int slot_bytes,
                               int64_t room, int most_slots, const DeviceInfo& device);

/// What a candidate's blocks do besides passing tiles through their rings.
struct BlockWork {
  int64_t blocks;            ///< That have work.
  int64_t activation_bytes;  ///< That each stages.
  int64_t readers = 1;       ///< How many blocks read each tile.
  int octets = 1;            ///< The mmas that each fragment of weights takes part in.
  bool leaves_room = false;  ///< Whether the next kernel fits beside a block.
};

/// What a kernel takes on an H100. Only the differences between candidates count.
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
