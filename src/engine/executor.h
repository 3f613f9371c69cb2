#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "engine/device_state.h"
#include "engine/flight.h"
#include "engine/networks.h"
#include "engine/step_tables.h"

namespace qmill::engine {

/// Runs the steps that have no drafts.
///
/// Prefill and decoding differ only in their rows' counts. A step in which all rows are equally
/// short is padded to one of a few shapes, and replays that shape's graph.
class Executor final : public StepQueue {
 public:
  /// `run` is the first stage's, and `caches` has an arena for each stage. If the arenas only
  /// measure, `measure` is all that may be called.
  Executor(Stages& stages, const Networks& networks, const Limits& limits, KvType kv_type,
           models::Runner run, models::LaterStages later, std::span<models::Arena> caches);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  /// The size of the first stage's step memory that the largest steps need.
  size_t measure();

  DeviceState& state() { return state_; }
  StepTables& tables() { return tables_; }
  /// One whose arena is the step memory that holds nothing between steps.
  models::Runner runner() const { return run_; }
  models::LaterStages& later_stages() { return later_; }
  /// How to wait for a step. If the CPU computes a part of it, that needs all cores.
  Event::Waiting waiting() const { return waiting_; }

  /// `start` needs fewer than `kTurns`.
  int in_flight() const override { return in_flight_; }
  void start(const Step& step) override;
  void finish(const Adjustments& adjustments) override;
  std::vector<Sample> collect() override;

  /// If `enqueue` throws, this leaves the tables and the staging memory fit for another step.
  template <class Enqueue>
  void or_recover(const Enqueue& enqueue) {
    try {
      enqueue();
    } catch (...) {
      tables_.forget();
      stages_.synchronize();  // The next step takes the same turn, with its staging memory.
      throw;
    }
  }

 private:
  int next_turn() const { return (oldest_turn_ + in_flight_) % kTurns; }
  /// The padded shape of a step that a graph can run.
  std::optional<StepShape> graph_shape(const StepShape& shape) const;
  void enqueue_step(const Step& step);
  void score(const Step& step);
  /// Ends the newest step, whose draws came from `logits_` or from a copy of it.
  void land();

  // These call ops and nothing else.
  void run_blocks(const StepShape& shape, bool settled);
  void project_for_draws(const StepShape& shape);
  void project(const TensorView& tokens, int64_t count);
  void draw(const TensorView& logits);

  Stages& stages_;
  Context& ctx_;  ///< The first stage's.
  Event::Waiting waiting_;
  const models::Decoder& decoder_;
  const Drafter* drafter_;
  Limits limits_;
  models::Runner run_;
  models::LaterStages later_;
  DeviceState state_;
  StepTables tables_;
  TensorView residual_;  ///< f32 [step_tokens, hidden].
  TensorView logits_;    ///< f32 [at least `sequences`, vocab].
  TensorView drawn_;     ///< i32 [sequences].

  Staging history_memory_;
  TensorView history_;  ///< i32 [kTurns, sequences]: the samples of each turn.
  std::vector<Flight> flights_;
  int oldest_turn_ = 0;
  int in_flight_ = 0;
  Staging scored_tokens_;
  /// By shape, and by whether they include the draws.
  std::map<std::pair<StepShape, bool>, StagedGraph> graphs_;
};

}  // namespace qmill::engine
