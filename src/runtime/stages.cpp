#include "runtime/stages.h"

#include <unistd.h>

#include <tuple>
#include <utility>

#include "qmill/error.h"

namespace qmill {

Stages::Stages(std::span<const Device> devices, int threads) {
  for (Device device : devices) {
    if (!device.is_cuda()) device.index = static_cast<int>(size());
    stages_.push_back({Context(device, threads), Stream(device), Event(device)});
    Stage& stage = stages_.back();
    stage.ctx.set_stream(stage.stream.handle());
    stage.ctx.promise_constant_weights();
  }
}

void Stages::hand_over(size_t from, size_t to) {
  if (recording_ != nullptr) return recording_->begin_turn(to);
  stages_[from].handed_over.record(stages_[from].ctx);
  stages_[from].handed_over.hold_up(stages_[to].ctx);
}

void Stages::allow_host_calls() {
  const Device device = stages_[0].ctx.device();
  if (!device.is_cuda() || host_calls_) return;
  host_calls_ = std::make_unique<HostCalls>(device);
  process_ = getpid();
}

void Stages::call_on_host(size_t stage, std::function<void()> function) {
  Context& ctx = stages_[stage].ctx;
  if (!ctx.device().is_cuda()) return function();
  const auto ask = [&] { await_host(ctx, host_calls_->flag()); };
  if (recording_ == nullptr)
    return host_calls_->expect(std::make_shared<HostCalls::Batch>(1, std::move(function)), ask);
  recording_->turns_.back().host_calls->push_back(std::move(function));
  ask();
}

void Stages::synchronize() {
  for (Stage& stage : stages_) qmill::synchronize(stage.ctx);
}

void Stages::finish() noexcept {
  for (Stage& stage : stages_) {
    try {
      qmill::synchronize(stage.ctx);
    } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch)
      // A device that has failed runs nothing.
    }
  }
  // A forked child lacks the thread, and would wait for it for ever.
  if (process_ != getpid()) std::ignore = host_calls_.release();
  host_calls_.reset();
}

StagedGraph::StagedGraph(Stages& stages, std::function<void()> enqueue) : stages_(stages) {
  if (!stages[0].device().is_cuda()) {
    turns_.push_back({.graph = Graph(stages[0], std::move(enqueue))});
    return;
  }
  begin_turn(0);
  stages.recording_ = this;
  try {
    enqueue();
  } catch (...) {
    stages.recording_ = nullptr;
    throw;
  }
  stages.recording_ = nullptr;
  turns_.back().graph = recorder_->finish();
}

void StagedGraph::begin_turn(size_t stage) {
  if (recorder_) turns_.back().graph = recorder_->finish();
  turns_.push_back({stage, std::make_shared<HostCalls::Batch>()});
  recorder_.emplace(stages_[stage]);
}

void StagedGraph::replay() const {
  size_t previous = 0;
  for (const Turn& turn : turns_) {
    if (turn.stage != previous) stages_.hand_over(std::exchange(previous, turn.stage), turn.stage);
    const auto launch = [&] { turn.graph->replay(stages_[turn.stage]); };
    if (turn.host_calls && !turn.host_calls->empty()) {
      stages_.host_calls_->expect(turn.host_calls, launch);
    } else {
      launch();
    }
  }
}

}  // namespace qmill
