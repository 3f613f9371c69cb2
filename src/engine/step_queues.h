#pragma once

#include <deque>
#include <memory>

#include "engine/drafters/speculator.h"
#include "engine/executor.h"
#include "engine/memory_plan.h"

namespace qmill::engine {

/// A model's executor and speculator, with the memory of their caches and steps.
class StepQueues {
 public:
  /// Allocates what `plan` says.
  StepQueues(Stages& stages, const Networks& networks, KvType kv_type, const MemoryPlan& plan);

  /// Fills in the bytes that queues need for the limits of `plan`, in which those are still 0.
  static void measure(Stages& stages, const Networks& networks, KvType kv_type, MemoryPlan& plan);

  Executor& executor() { return *executor_; }
  /// Where `step` runs.
  StepQueue& queue_for(const Step& step);

 private:
  StepQueues(Stages& stages, const Networks& networks, KvType kv_type, const MemoryPlan& plan,
             bool measuring);

  std::deque<Buffer> memory_;
  std::vector<models::Arena> caches_;     ///< One for each stage, or none.
  std::deque<models::Offload> offloads_;  ///< One for each stage, or none.
  std::unique_ptr<Executor> executor_;
  std::unique_ptr<Speculator> speculator_;
};

}  // namespace qmill::engine
