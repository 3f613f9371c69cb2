#pragma once

#include <memory>

#include "engine/drafters/speculator.h"
#include "engine/executor.h"
#include "engine/memory_plan.h"

namespace qmill::engine {

/// A checkpoint on its device, with its memory and its executor. `Model` and `Engine` both stand
/// on it.
class LoadedModel {
 public:
  LoadedModel(const io::Checkpoint& checkpoint, const ModelOptions& options, Driver driver);
  LoadedModel(const LoadedModel&) = delete;
  LoadedModel& operator=(const LoadedModel&) = delete;
  ~LoadedModel();

  const ModelInfo& info() const { return info_; }
  const Limits& limits() const { return plan_.limits; }
  Context& ctx() { return ctx_; }
  Executor& executor() { return *executor_; }
  /// Where `step` runs.
  StepQueue& queue_for(const Step& step);
  const DraftPolicy& draft_policy() const { return networks_->policy; }

 private:
  /// Plans the memory, and returns the drafter that the plan is for.
  DraftSource plan(const io::Checkpoint& checkpoint, const ModelOptions& options, Driver driver);

  Context ctx_;
  Stream stream_;
  MemoryPlan plan_;
  Buffer weights_;
  Buffer cache_;
  Buffer step_memory_;
  std::unique_ptr<Networks> networks_;
  std::unique_ptr<models::Offload> offload_;
  std::unique_ptr<Executor> executor_;
  std::unique_ptr<Speculator> speculator_;
  ModelInfo info_;
};

}  // namespace qmill::engine
