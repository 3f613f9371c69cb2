#include "engine/drafters/speculator.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/rows.h"
#include "ops/logits.h"

namespace qmill::engine {
namespace {

/// The host enqueues a round while the one before it runs.
constexpr size_t kFlights = 2;

template <class T>
constexpr int64_t kWords = sizeof(T) / sizeof(int32_t);

Round* place_round(models::Arena& arena) {
  static Round never_touched;  // Measuring takes the addresses of its tables.
  std::byte* memory = arena.take(sizeof(Round));
  return arena.measuring() ? &never_touched : reinterpret_cast<Round*>(memory);
}

}  // namespace

Speculator::Speculator(Stages& stages, const Networks& networks, const Limits& limits,
                       Executor& executor, models::Arena& cache)
    : stages_(stages),
      ctx_(stages[0]),
      networks_(networks),
      limits_(limits),
      executor_(executor),
      run_(executor.runner()),
      later_(executor.later_stages()),
      memory_{.round = place_round(cache),
              .texts = cache.tensor(DType::kI32, {limits.sequences, limits.context + 1}),
              .lengths = cache.tensor(DType::kI32, {limits.sequences})} {
  const auto rows_of = [&](DType type, int64_t width, size_t stage = 0) {
    models::Arena& scratch = stage == 0 ? run_.scratch() : later_.scratch(stage);
    return scratch.tensor(type, {limits.round_tokens(), width});
  };
  const models::DecoderConfig& config = networks.decoder.config();
  residual_ = rows_of(DType::kF32, config.hidden);
  logits_ = rows_of(DType::kF32, config.vocab);
  adjusted_logits_ = rows_of(DType::kF32, config.vocab);
  for (const models::StateSpec& spec : executor.state().specs()) {
    const auto* state = std::get_if<models::RecurrentState>(&spec);
    const size_t stage = networks.stage_of(traces_.size());
    traces_.push_back(state ? rows_of(state->trace_type, state->trace_width, stage) : TensorView{});
  }
  while (!cache.measuring() && flights_.size() < kFlights)
    flights_.emplace_back(ctx_.device(), executor.waiting());
}

size_t Speculator::measure() {
  for (const int rows : {1, limits_.round_rows()}) {
    for (const int place : {0, 1}) enqueue(Pass::kPropose, rows, place);
    verify(args_for(rows, limits_.round_places(rows)));
    commit(args_for(rows, limits_.round_places(rows)));
  }
  sample(logits_);
  networks_.drafter->measure_catching_up(run_, drafting_for(1));
  return run_.scratch().peak();
}

TensorView Speculator::list(int32_t* table, int64_t count) const {
  return TensorView::contiguous(table, DType::kI32, ctx_.device(), {count});
}

TensorView Speculator::logits_of(const RoundArgs& args) const {
  return logits_.slice(0, 0, args.rows * args.places);
}

RoundArgs Speculator::args_for(int rows, int places) const {
  return {memory_.round, rows, places, memory_.texts, memory_.lengths};
}

// Every pass is a graph of its own, and so starts when all that writes its tables has ended.
Drafting Speculator::drafting_for(int rows) {
  const std::span own = executor_.state()
                            .for_step(executor_.tables(), {rows, rows, 1, rows}, /*settled=*/true)
                            .subspan(networks_.decoder.blocks());
  return {args_for(rows, limits_.round_places(rows)),
          {own.begin(), own.end()},
          residual_.slice(0, 0, rows)};
}

std::vector<models::BlockState> Speculator::states_for(const RoundArgs& args) {
  const int rows = args.rows;
  const std::span plain =
      executor_.state().for_step(executor_.tables(), {rows, rows, 1, rows}, /*settled=*/true);
  std::vector<models::BlockState> states(plain.begin(), plain.end());
  for (size_t i = 0; i < states.size(); ++i) {
    SequenceBatch& batch = states[i].paged_batch;
    batch.lengths = list(args.round->place_lengths[args.places - 1], rows);
    batch.row_starts = list(args.round->row_starts, rows + 1);
    batch.max_new_tokens = args.places;
    states[i].drafts = list(args.round->unkept, rows);
    if (traces_[i].present()) states[i].trace = traces_[i].slice(0, 0, rows * args.places);
  }
  return states;
}

void Speculator::verify(const RoundArgs& args) {
  const models::Decoder& target = networks_.decoder;
  const TensorView residual = residual_.slice(0, 0, args.rows * args.places);
  run_.pack_drafts({args});
  const TensorView ids = list(args.round->ids, residual.shape[0]);
  target.embed(run_, ids, residual);
  target.run_blocks(run_, states_for(args), ids, residual, &later_);
  target.project(run_, residual, logits_of(args));
}

void Speculator::commit(const RoundArgs& args) {
  const std::vector<models::BlockState> states = states_for(args);
  const int tokens = args.rows * args.places;
  networks_.decoder.commit(run_, states, list(args.round->kept, args.rows), &later_);
  networks_.drafter->follow(run_, std::span(states).subspan(networks_.decoder.blocks()),
                            list(args.round->ids, tokens), residual_.slice(0, 0, tokens));
}

void Speculator::sample(const TensorView& logits) {
  Round& round = *memory_.round;
  const int64_t tokens = logits.shape[0];
  run_.sample(
      {logits,
       TensorView::contiguous(round.settings, DType::kI32, ctx_.device(), {tokens, kSamplingWords}),
       list(round.draws, tokens), list(round.drawn, tokens)});
}

void Speculator::enqueue(Pass pass, int rows, int number) {
  if (pass == Pass::kPropose) return networks_.drafter->propose(run_, drafting_for(rows), number);
  if (pass == Pass::kVerify) return verify(args_for(rows, number));
  commit(args_for(rows, number));
}

const StagedGraph& Speculator::graph(Pass pass, int rows, int number) {
  const auto record = [=, this] { enqueue(pass, rows, number); };
  return graphs_.try_emplace({pass, rows, number}, stages_, record).first->second;
}

void Speculator::describe(const Step& step, RoundFlight& flight) {
  std::vector<RoundRow> given;
  flight.alternatives.clear();
  for (const Row& row : step.rows) {
    const Sequence& sequence = *row.sequence;
    const int held = sequence.drafted_length > 0 ? sequence.drafted_length + 1 : 0;
    if (const std::span news = row.text.subspan(held); !news.empty()) {
      copy_bytes(ctx_, row_of<int32_t>(memory_.texts, sequence.slot) + held, news.data(),
                 news.size_bytes());
    }
    given.push_back({.sampling = row.draw->sampling,
                     .slot = sequence.slot,
                     .length = sequence.length,
                     .draw = row.draw->number,
                     .behind = row.tokens == nullptr ? 1 : 0,
                     .stop = row.stop,
                     .alternatives = row.alternatives.value_or(-1)});
    flight.alternatives.push_back(row.alternatives);
  }
  executor_.tables().write_sequences(ctx_, step, flight.patches);
  const TensorView staged = flight.given.put(given, kWords<RoundRow>);
  run_.begin_round({flight.args, static_cast<const RoundRow*>(staged.data)});
}

void Speculator::start(const Step& step) {
  const int rows = static_cast<int>(step.rows.size()), places = step.drafts + 1;
  RoundFlight& flight = next_flight();
  executor_.or_recover([&] {
    flight.args = args_for(rows, places);
    flight.adjusted = step.adjusted;
    flight.place = 0;
    flight.open_rows.resize(rows);
    std::iota(flight.open_rows.begin(), flight.open_rows.end(), 0);
    // A drafter that follows the target keeps recurrent state too.
    flight.commit = limits_.recurrent() ? &graph(Pass::kCommit, rows, places) : nullptr;

    describe(step, flight);
    const Drafting drafting = drafting_for(rows);
    for (int row = 0; row < rows; ++row)
      networks_.drafter->catch_up(run_, drafting, row, step.rows[row]);
    for (int place = 0; place < networks_.drafter->passes(step.drafts); ++place)
      graph(Pass::kPropose, rows, place).replay();
    graph(Pass::kVerify, rows, places).replay();
    if (step.adjusted) return;
    draw(flight, logits_of(flight.args));
    enqueue_commit(flight);
    ++in_flight_;
  });
}

void Speculator::finish(const Adjustments& adjustments) {
  RoundFlight& flight = next_flight();
  executor_.or_recover([&] {
    try {
      TensorView logits = logits_of(flight.args);
      if (flight.wants_logprobs()) {
        logits.data = adjusted_logits_.data;
        if (flight.place == 0)
          copy_bytes(ctx_, logits.data, logits_.data, logits.elements() * sizeof(float));
      }
      flight.adjust(ctx_, logits, adjustments);
      draw(flight, logits);
      ++in_flight_;
    } catch (...) {
      // The prefix cache counts on the state of the rows that have ended already.
      if (flight.place > 0) enqueue_commit(flight);
      throw;
    }
  });
}

void Speculator::draw(RoundFlight& flight, const TensorView& logits) {
  const int64_t tokens = logits.shape[0];
  auto* results = static_cast<RoundDraw*>(flight.results.words(tokens, kWords<RoundDraw>).data);
  flight.draws = results;
  sample(logits);
  run_.judge_drafts({flight.args, results, networks_.synthetic_rate});
  if (flight.wants_logprobs()) {
    flight.logprobs.compute(ctx_, logits_of(flight.args), list(memory_.round->drawn, tokens),
                            list(memory_.round->alternatives, tokens));
  }
  flight.done.record(ctx_);
}

void Speculator::enqueue_commit(RoundFlight& flight) {
  if (const StagedGraph* commit = std::exchange(flight.commit, nullptr)) commit->replay();
}

std::vector<Sample> Speculator::collect() {
  RoundFlight& flight = flights_[oldest_];
  flight.done.wait();
  std::vector<Sample> samples(flight.args.rows);
  for (const int row : flight.open_rows) {
    const int token = row * flight.args.places + flight.place;
    samples[row] = {.token = flight.draws[token].token, .verdict = flight.draws[token].verdict};
    if (const std::optional<int> wanted = flight.alternatives[row])
      samples[row].logprobs = flight.logprobs.read(token, *wanted);
  }
  ++flight.place;
  std::erase_if(flight.open_rows,
                [&](int row) { return samples[row].verdict != Verdict::kAccepted; });
  if (flight.adjusted || flight.open_rows.empty()) --in_flight_;
  if (flight.open_rows.empty()) {
    enqueue_commit(flight);
    oldest_ = (oldest_ + 1) % flights_.size();
  }
  return samples;
}

}  // namespace qmill::engine
