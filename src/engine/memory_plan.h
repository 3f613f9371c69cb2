// Sizes a model's context, pool and batch for the memory of the devices that it lies on.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "engine/limits.h"
#include "engine/networks.h"
#include "models/offload.h"
#include "qmill/model.h"

namespace qmill::engine {

/// Who decides what a step computes.
enum class Driver : uint8_t {
  /// The user of a `Model`, who may cut a sequence back anywhere, and is never preempted.
  kCaller,
  kScheduler,
};

/// Weights move to other devices rather than leave the pool with fewer tokens than this.
inline constexpr int64_t kLeastPoolTokens = 4096;

/// A device, and the memory that one stage may take of it.
struct Room {
  Device device;
  size_t bytes = 0;
};

/// A stage's allocations.
struct StagePlan {
  Room room;
  size_t weight_bytes = 0;
  size_t cache_bytes = 0;
  size_t step_bytes = 0;  ///< Activations, workspaces and the description of a batch.
  models::Offload::Sizes offload{};

  size_t total_bytes() const {
    return weight_bytes + cache_bytes + step_bytes + offload.device_bytes();
  }
  bool fits() const { return total_bytes() <= room.bytes; }
};

/// A model's allocations, the limits that they serve, and what it keeps on the host.
struct MemoryPlan {
  Limits limits;
  int64_t cache_tokens = 0;  ///< Over all sequences.
  std::vector<StagePlan> stages{};

  models::Placement placement{};
  size_t host_weight_bytes = 0;
  size_t host_copy_bytes = 0;
  size_t exchange_bytes = 0;  ///< On the host, for what crosses between stages.

  bool fits() const;
  size_t host_bytes() const;
  /// Over all stages.
  size_t sum(size_t StagePlan::*bytes) const;
};

/// Throws `InvalidArgument` for a size that is out of range.
void check_sizes(const ModelOptions& options, Driver driver);

/// These two take `networks` that have only been measured, and a room for each stage.
/// The largest plan that fits, or else the smallest of all.
MemoryPlan best_plan(Stages& stages, std::span<const Room> rooms, const Networks& networks,
                     const ModelOptions& options, Driver driver);
/// The smallest plan that still has `kLeastPoolTokens` if more are wanted, whether it fits or not.
MemoryPlan least_plan(Stages& stages, std::span<const Room> rooms, const Networks& networks,
                      const ModelOptions& options, Driver driver);

}  // namespace qmill::engine
