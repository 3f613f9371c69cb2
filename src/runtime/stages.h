#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/host_calls.h"
#include "runtime/runtime.h"

namespace qmill {

class StagedGraph;

/// The devices that take turns at a model's step. Each is a stage, with a context and a stream of
/// its own, even where two are the same GPU. Work starts and ends on stage 0. Use them from one
/// thread at a time.
///
/// No stage addresses another's memory, and no CUDA graph spans two, so GPUs need no peer access.
class Stages {
 public:
  /// The devices are all GPUs, or all the CPU. Stages on the CPU are numbered as if they were
  /// different devices, so that their ops refuse each other's tensors too.
  Stages(std::span<const Device> devices, int threads);
  Stages(const Stages&) = delete;
  Stages& operator=(const Stages&) = delete;
  ~Stages() { finish(); }

  size_t size() const { return stages_.size(); }
  Context& operator[](size_t stage) { return stages_[stage].ctx; }

  /// Makes the later work of `to` wait for all that `from` has been given.
  void hand_over(size_t from, size_t to);

  /// Must precede `call_on_host`. It allocates, which a graph could not capture.
  void allow_host_calls();
  /// Enqueues a call of `function`, which may neither throw nor use a GPU. For a GPU another thread
  /// makes that call, and in a graph makes it at each replay.
  void call_on_host(size_t stage, std::function<void()> function);

  /// Waits for all that has been enqueued.
  void synchronize();
  /// Likewise, but also on a device that has failed. Afterwards nothing uses the caller's memory.
  void finish() noexcept;

 private:
  friend class StagedGraph;

  struct Stage {
    Context ctx;
    Stream stream;
    Event handed_over;
  };

  std::vector<Stage> stages_;
  std::unique_ptr<HostCalls> host_calls_;
  int process_ = 0;  ///< The one that has the thread of `host_calls_`.
  StagedGraph* recording_ = nullptr;
};

/// A `Graph` of work on several stages: one graph for each turn that a stage takes.
class StagedGraph {
 public:
  StagedGraph(Stages& stages, std::function<void()> enqueue);

  void replay() const;

 private:
  friend class Stages;

  struct Turn {
    size_t stage = 0;
    std::shared_ptr<HostCalls::Batch> host_calls{};
    std::optional<Graph> graph{};
  };

  /// Ends the turn that is being recorded, if there is one, and starts to record another.
  void begin_turn(size_t stage);

  Stages& stages_;
  std::vector<Turn> turns_;
  std::optional<Graph::Recorder> recorder_;
};

}  // namespace qmill
