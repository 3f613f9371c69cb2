#pragma once

#include "engine/loaded_model.h"
#include "engine/scheduler.h"

namespace qmill::engine {

/// Feeds a scheduler's steps to an executor. On a GPU the host stays one step ahead.
class Pipeline {
 public:
  Pipeline(const io::Checkpoint& checkpoint, const ModelOptions& options);

  const ModelInfo& info() const { return model_.info(); }
  Scheduler& scheduler() { return scheduler_; }
  EngineStats stats() const;

  /// Starts a step if one can run, and waits for the one before it. A step that runs out of memory
  /// fails its requests. After any other exception, the pipeline must not advance again.
  void advance();

 private:
  /// Draws for an adjusted step, whose logits the device computes meanwhile.
  void adjust(const Step& step);
  /// Waits until at most `steps` are in flight.
  void drain_to(int steps);
  /// Counts the time that `work` takes as scheduling.
  template <class Work>
  decltype(auto) timed(const Work& work);

  LoadedModel model_;
  Scheduler scheduler_;
  StepQueue* queue_;  ///< Of the steps in flight.
  double scheduling_seconds_ = 0;
};

}  // namespace qmill::engine
