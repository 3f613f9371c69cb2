#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/drafters/source.h"
#include "engine/limits.h"
#include "io/checkpoint.h"
#include "models/offload.h"
#include "qmill/context.h"
#include "qmill/model.h"

namespace qmill::engine {

/// Who decides what a step computes.
enum class Driver : uint8_t {
  /// The user of a `Model`, who may cut a sequence back anywhere, and is never preempted.
  kCaller,
  kScheduler,
};

/// A model's three allocations, the limits that they serve, and what it keeps on the host.
struct MemoryPlan {
  Limits limits;
  int64_t cache_tokens = 0;  ///< Over all sequences.
  size_t weight_bytes = 0;
  size_t cache_bytes = 0;
  size_t step_bytes = 0;  ///< Activations, workspaces and the description of a batch.

  models::Placement placement{};
  size_t host_weight_bytes = 0;
  size_t host_copy_bytes = 0;
  models::Offload::Sizes offload{};

  size_t total_bytes() const {
    return weight_bytes + cache_bytes + step_bytes + offload.device_bytes();
  }
  size_t host_bytes() const { return host_weight_bytes + host_copy_bytes + offload.exchange_bytes; }
};

/// Checks the options and the whole checkpoint, and sizes the model without loading it. Throws
/// `OutOfMemory` if it does not fit in `free_bytes`, even with the help of the host.
MemoryPlan plan_memory(Context& ctx, const io::Checkpoint& checkpoint, const ModelOptions& options,
                       size_t free_bytes, Driver driver = Driver::kCaller,
                       const DraftSource& draft = {});

}  // namespace qmill::engine
