#pragma once

#include <memory>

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

 private:
  Context ctx_;
  Stream stream_;
  MemoryPlan plan_;
  Buffer weights_;
  Buffer cache_;
  Buffer step_memory_;
  std::unique_ptr<models::Decoder> decoder_;
  std::unique_ptr<Executor> executor_;
  ModelInfo info_;
};

}  // namespace qmill::engine
