#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/drafters/source.h"
#include "engine/limits.h"
#include "io/checkpoint.h"
#include "qmill/context.h"
#include "qmill/model.h"

namespace qmill::engine {

/// Who decides what a step computes.
enum class Driver : uint8_t {
  /// The user of a `Model`, who may cut a sequence back anywhere, and is never preempted.
  kCaller,
  kScheduler,
};

/// A model's three allocations, and the limits that they serve.
struct MemoryPlan {
  Limits limits;
  int64_t cache_tokens = 0;  ///< Over all sequences.
  size_t weight_bytes = 0;
  size_t cache_bytes = 0;
  size_t step_bytes = 0;  ///< Activations, workspaces and the description of a batch.

  size_t total_bytes() const { return weight_bytes + cache_bytes + step_bytes; }
};

/// Checks the options and the whole checkpoint, and sizes the model without loading it. Throws
/// `OutOfMemory` if it does not fit in `free_bytes`.
MemoryPlan plan_memory(Context& ctx, const io::Checkpoint& checkpoint, const ModelOptions& options,
                       size_t free_bytes, Driver driver = Driver::kCaller,
                       const DraftSource& draft = {});

}  // namespace qmill::engine
