#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/fit.h"
#include "engine/step_queues.h"

namespace qmill::engine {

/// A checkpoint on its devices, with its memory and its executor. `Model` and `Engine` both stand
/// on it.
class LoadedModel {
 public:
  LoadedModel(const io::Checkpoint& checkpoint, const ModelOptions& options, Driver driver);
  LoadedModel(const LoadedModel&) = delete;
  LoadedModel& operator=(const LoadedModel&) = delete;
  ~LoadedModel() { stages_->finish(); }  // Steps in flight use the memory that is about to go.

  const ModelInfo& info() const { return info_; }
  const Limits& limits() const { return plan_.limits; }
  Executor& executor() { return queues_->executor(); }
  /// Where `step` runs.
  StepQueue& queue_for(const Step& step) { return queues_->queue_for(step); }
  const DraftPolicy& draft_policy() const { return networks_->policy; }

 private:
  /// Plans the memory, and returns the drafter that the plan is for. If it leaves out an MTP layer,
  /// it adds the reason to `warnings`.
  DraftSource plan(const io::Checkpoint& checkpoint, const ModelOptions& options, Driver driver,
                   std::vector<std::string>& warnings);
  std::vector<StageInfo> describe_stages() const;

  MemoryPlan plan_;
  std::unique_ptr<Stages> stages_;
  std::vector<Buffer> weights_;  ///< For each stage.
  std::unique_ptr<Networks> networks_;
  std::unique_ptr<StepQueues> queues_;
  ModelInfo info_;
};

}  // namespace qmill::engine
