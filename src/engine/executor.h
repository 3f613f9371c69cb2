#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "engine/device_state.h"
#include "engine/logprob_buffer.h"
#include "engine/step_tables.h"
#include "models/decoder.h"

namespace qmill::engine {

/// Enqueues the device's work for steps, and brings their samples back.
///
/// Prefill and decoding differ only in their rows' counts. A step in which all rows are equally
/// short is padded to one of a few shapes, and replays that shape's graph.
class Executor {
 public:
  /// If the arenas only measure, `measure` is all that may be called.
  Executor(Context& ctx, const models::Decoder& decoder, const Limits& limits, KvType kv_type,
           models::Arena step_memory, models::Arena& cache);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  /// The size of the step memory that the largest steps need.
  size_t measure();

  const DeviceState& state() const { return state_; }
  /// The steps whose draws have been enqueued, and not collected. `start` needs fewer than
  /// `kTurns`.
  int in_flight() const { return in_flight_; }

  /// Enqueues a step. An adjusted one stops short of its draws, and `finish` must follow. If either
  /// throws, the step gives no samples and its rows' new state is undefined.
  void start(const Step& step);
  void finish(const Adjustments& adjustments);
  /// Waits for the oldest step in flight, and returns a sample for each of its rows that draws.
  std::vector<Sample> collect();

 private:
  /// What a step holds from its start until it is collected.
  struct Flight {
    explicit Flight(Device device);

    Staging patches, edits, masks;
    LogprobBuffer logprobs;
    Event done;
    std::vector<std::optional<int>> alternatives;  ///< For each row that draws.

    bool wants_logprobs() const;
  };

  int next_turn() const { return (oldest_turn_ + in_flight_) % kTurns; }
  /// The padded shape of a step that a graph can run.
  std::optional<StepShape> graph_shape(const StepShape& shape) const;
  void enqueue_step(const Step& step);
  void score(const Step& step);
  /// Ends the newest step, whose draws came from `logits_` or from a copy of it.
  void land();
  template <class Enqueue>
  void or_recover(const Enqueue& enqueue);

  // These call ops and nothing else.
  void run_blocks(const StepShape& shape, bool settled);
  void project_for_draws(const StepShape& shape);
  void project(const TensorView& tokens, int64_t count);
  void draw(const TensorView& logits);

  Context& ctx_;
  const models::Decoder& decoder_;
  Limits limits_;
  models::Runner run_;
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
  std::map<std::pair<StepShape, bool>, Graph> graphs_;
};

}  // namespace qmill::engine
