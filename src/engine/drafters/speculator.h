#pragma once

#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

#include "engine/drafters/drafter.h"
#include "engine/executor.h"

namespace qmill::engine {

/// Enqueues the device's work for rounds, as the executor does for other steps:
///
/// 1. The drafter's passes, a graph each.
/// 2. One graph that runs the target on all places. Recurrent blocks leave their state alone.
/// 3. A draw after each place, and the verdicts.
/// 4. One graph that commits the accepted places to the recurrent state.
///
/// Rejected keys and values need no undoing: they lie past the sequence's length. That length stays
/// on the device, so the next round can be enqueued before the host has heard of this one.
///
/// `collect` returns one place at a time. An adjusted round also draws one place at a time, each
/// with its own `finish`, so penalties and masks see only tokens that count.
class Speculator final : public StepQueue {
 public:
  /// It uses the executor's tables, state and scratch memory, so only one of the two may have steps
  /// in flight. If the arenas only measure, `measure` is all that may be called.
  Speculator(Stages& stages, const Networks& networks, const Limits& limits, Executor& executor,
             models::Arena& cache);
  Speculator(const Speculator&) = delete;
  Speculator& operator=(const Speculator&) = delete;

  /// The size of the first stage's step memory that the largest rounds need.
  size_t measure();
  models::LaterStages& later_stages() { return later_; }

  int in_flight() const override { return in_flight_; }
  void start(const Step& step) override;
  void finish(const Adjustments& adjustments) override;
  std::vector<Sample> collect() override;

 private:
  enum class Pass : uint8_t { kPropose, kVerify, kCommit };

  struct RoundFlight : Flight {
    RoundFlight(Device device, Event::Waiting waiting)
        : Flight(device, waiting), given(device), results(device) {}

    Staging given, results;
    RoundArgs args{};
    bool adjusted = false;
    const StagedGraph* commit = nullptr;  ///< Until it is enqueued.
    const RoundDraw* draws = nullptr;
    int place = 0;               ///< The next to collect,
    std::vector<int> open_rows;  ///< and the rows that reach it.
  };

  RoundFlight& next_flight() { return flights_[(oldest_ + in_flight_) % flights_.size()]; }
  RoundArgs args_for(int rows, int places) const;
  Drafting drafting_for(int rows);
  /// The states of the target's blocks and then of the drafter, for a pass over all places.
  std::vector<models::BlockState> states_for(const RoundArgs& args);
  /// `number` is the place that a pass proposes from, or else the number of places.
  const StagedGraph& graph(Pass pass, int rows, int number);
  void describe(const Step& step, RoundFlight& flight);
  void draw(RoundFlight& flight, const TensorView& logits);
  void enqueue_commit(RoundFlight& flight);

  // These call ops and nothing else.
  void enqueue(Pass pass, int rows, int number);
  void verify(const RoundArgs& args);
  void commit(const RoundArgs& args);
  void sample(const TensorView& logits);

  TensorView list(int32_t* table, int64_t count) const;
  TensorView logits_of(const RoundArgs& args) const;

  Stages& stages_;
  Context& ctx_;  ///< The first stage's.
  const Networks& networks_;
  Limits limits_;
  Executor& executor_;
  models::Runner run_;
  models::LaterStages later_;
  RoundArgs memory_;  ///< Without sizes.

  // These last through a round, with a row for each of its tokens.
  TensorView residual_;
  TensorView logits_;
  TensorView adjusted_logits_;      ///< A copy, if log-probabilities need the model's own.
  std::vector<TensorView> traces_;  ///< For each state, on its stage.

  std::vector<RoundFlight> flights_;
  size_t oldest_ = 0;
  int in_flight_ = 0;
  std::map<std::tuple<Pass, int, int>, StagedGraph> graphs_;
};

}  // namespace qmill::engine
