#include "engine/executor.h"

#include <algorithm>
#include <bit>

#include "base/rows.h"

namespace qmill::engine {
namespace {

/// Scores are made for this many tokens at a time: 131 MB of logits for Llama 3's vocabulary.
constexpr int kScoredTokens = 256;

/// Beyond these, launching a step's kernels takes the host less time than running them takes the
/// GPU, and a graph would add only its padding. Steps of one token a row are always graphs.
constexpr int kLongestGraphRow = 16;
constexpr int kMostGraphTokens = 256;

/// The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on.
int padded(int size) {
  return round_up(size, std::max(1, static_cast<int>(std::bit_floor<unsigned>(size) / 2)));
}

StepShape shape_of(const Step& step) {
  StepShape shape{.rows = static_cast<int>(step.rows.size())};
  for (const Row& row : step.rows) {
    shape.tokens += row.count;
    shape.longest_row = std::max(shape.longest_row, row.count);
    shape.draws += row.draw ? 1 : 0;
  }
  return shape;
}

TensorView first(const TensorView& view, int64_t rows) { return view.slice(0, 0, rows); }

/// One row of a matrix, as a list.
TensorView list_of(const TensorView& matrix, int64_t row) {
  return TensorView::contiguous(row_of<int32_t>(matrix, row), matrix.dtype, matrix.device,
                                {matrix.shape[1]});
}

}  // namespace

Executor::Executor(Stages& stages, const Networks& networks, const Limits& limits, KvType kv_type,
                   models::Runner run, models::LaterStages later, std::span<models::Arena> caches)
    : stages_(stages),
      ctx_(stages[0]),
      waiting_(networks.host ? Event::Waiting::kAsleep : Event::Waiting::kAwake),
      decoder_(networks.decoder),
      drafter_(networks.drafter.get()),
      limits_(limits),
      run_(run),
      later_(std::move(later)),
      state_(stages, caches, networks, kv_type, limits),
      tables_(run_.scratch(), limits),
      residual_(
          run_.scratch().tensor(DType::kF32, {limits.step_tokens(), decoder_.config().hidden})),
      logits_(run_.scratch().tensor(
          DType::kF32, {std::max(limits.sequences, std::min(limits.chunk, kScoredTokens)),
                        decoder_.config().vocab})),
      drawn_(run_.scratch().tensor(DType::kI32, {limits.sequences})),
      history_memory_(ctx_.device()),
      history_(
          TensorView::contiguous(nullptr, DType::kI32, ctx_.device(), {kTurns, limits.sequences})),
      scored_tokens_(ctx_.device()) {
  if (run_.scratch().measuring()) return;
  history_ = history_memory_.words(kTurns, limits.sequences);
  while (flights_.size() < kTurns) flights_.emplace_back(ctx_.device(), waiting_);
}

size_t Executor::measure() {
  const int rows = limits_.sequences;
  run_blocks({rows, limits_.step_tokens(), std::max(2, limits_.chunk), rows}, false);
  run_blocks({rows, rows, 1, rows, /*shares_prefixes=*/true}, true);
  project(tables_.drawing_tokens, logits_.shape[0]);
  const models::Arena::Scope scope(run_.scratch());
  draw(run_.scratch().tensor(DType::kF32, {rows, logits_.shape[1]}));
  return run_.scratch().peak();
}

void Executor::run_blocks(const StepShape& shape, bool settled) {
  const TensorView residual = first(residual_, shape.tokens);
  const TensorView ids = first(tables_.ids, shape.tokens);
  const std::span states = state_.for_step(tables_, shape, settled);
  decoder_.embed(run_, ids, residual);
  decoder_.run_blocks(run_, states, ids, residual, &later_);
  if (drafter_ != nullptr) drafter_->follow(run_, states.subspan(decoder_.blocks()), ids, residual);
}

void Executor::project_for_draws(const StepShape& shape) {
  if (shape.draws == shape.tokens) {
    decoder_.project(run_, first(residual_, shape.draws), first(logits_, shape.draws));
  } else if (shape.draws > 0) {
    project(first(tables_.drawing_tokens, shape.draws), shape.draws);
  }
}

void Executor::project(const TensorView& tokens, int64_t count) {
  const models::Arena::Scope scope(run_.scratch());
  const TensorView hidden = run_.scratch().tensor(DType::kF32, {count, residual_.shape[1]});
  run_.select_rows({residual_, tokens, hidden});
  decoder_.project(run_, hidden, first(logits_, count));
}

void Executor::draw(const TensorView& logits) {
  const int64_t rows = logits.shape[0];
  const TensorView drawn = first(drawn_, rows);
  run_.sample({logits, first(tables_.settings, rows), first(tables_.draw_numbers, rows), drawn});
  run_.record_tokens({.tokens = drawn,
                      .slots = first(tables_.drawing_slots, rows),
                      .ids = first(tables_.ids, rows),
                      .lengths = first(tables_.lengths, rows),
                      .draws = first(tables_.draw_numbers, rows),
                      .turns = first(tables_.turns, rows),
                      .latest = tables_.latest,
                      .history = history_.slice(1, 0, rows)});
}

std::optional<StepShape> Executor::graph_shape(const StepShape& shape) const {
  if (!ctx_.device().is_cuda() || shape.draws < shape.rows ||
      shape.tokens < shape.rows * shape.longest_row)
    return {};
  const int rows = std::min(padded(shape.rows), limits_.sequences);
  const int count = padded(shape.longest_row);
  if (count > 1 && (count > kLongestGraphRow ||
                    rows * count > std::min(kMostGraphTokens, limits_.step_tokens())))
    return {};
  return StepShape{rows, rows * count, count, rows};
}

void Executor::start(const Step& step) {
  or_recover([&] {
    std::vector<std::optional<int>>& alternatives = flights_[next_turn()].alternatives;
    alternatives.clear();
    for (const Row& row : step.rows) {
      if (row.draw) alternatives.push_back(row.alternatives);
    }
    state_.copy(step.restores);
    enqueue_step(step);
    state_.copy(step.snapshots);
    if (!step.adjusted) land();
  });
}

void Executor::enqueue_step(const Step& step) {
  const bool scores =
      std::ranges::any_of(step.rows, [](const Row& row) { return row.scores.count > 0; });
  const StepShape exact = shape_of(step);
  const std::optional<StepShape> for_graph = scores ? std::nullopt : graph_shape(exact);
  StepShape shape = for_graph.value_or(exact);
  const bool draws = !step.adjusted;
  const auto enqueue = [&] {
    run_blocks(shape, for_graph.has_value());  // A graph starts when all earlier work has ended.
    if (scores) score(step);
    project_for_draws(shape);
    if (draws) draw(first(logits_, shape.draws));
  };
  tables_.write(ctx_, step, shape, next_turn(), flights_[next_turn()].patches);
  shape.shares_prefixes = state_.gains_from_sparing(tables_.spared_keys(), shape.rows);
  if (!for_graph) return enqueue();
  graphs_.try_emplace({shape, draws}, stages_, enqueue).first->second.replay();
}

void Executor::score(const Step& step) {
  struct Scored {
    int32_t token;  ///< Among the step's.
    const Row* row;
    int index;  ///< Among the row's scores.
  };
  std::vector<Scored> all;
  int32_t start = 0;
  for (const Row& row : step.rows) {
    for (int i = 0; i < row.scores.count; ++i)
      all.push_back({start + row.scores.first + i, &row, i});
    start += row.count;
  }

  const int64_t vocab = logits_.shape[1];
  LogprobBuffer& logprobs = flights_[next_turn()].logprobs;
  for (std::span rest(all); !rest.empty();) {
    const int64_t count = std::min(std::ssize(rest), logits_.shape[0]);
    const TensorView lists = scored_tokens_.words(3, count);
    const TensorView tokens = list_of(lists, 0), targets = list_of(lists, 1),
                     wanted = list_of(lists, 2);
    for (int64_t i = 0; i < count; ++i) {
      const auto& [token, row, index] = rest[i];
      const bool has_target = row->scores.logprobs != nullptr;
      *row_of<int32_t>(tokens, i) = token;
      *row_of<int32_t>(targets, i) = has_target ? row->tokens[row->scores.first + index + 1] : 0;
      *row_of<int32_t>(wanted, i) = has_target ? row->alternatives.value_or(0) : -1;
    }
    project(tokens, count);
    logprobs.compute(ctx_, first(logits_, count), targets, wanted);
    for (int64_t i = 0; i < count; ++i) {
      if (float* out = rest[i].row->scores.logits) {
        copy_bytes(ctx_, out + rest[i].index * vocab, row_of<float>(logits_, i),
                   vocab * sizeof(float));
      }
    }
    synchronize(ctx_);
    for (int64_t i = 0; i < count; ++i) {
      if (Logprobs* out = rest[i].row->scores.logprobs)
        out[rest[i].index] = logprobs.read(i, *row_of<int32_t>(wanted, i));
    }
    rest = rest.subspan(count);
  }
}

void Executor::finish(const Adjustments& adjustments) {
  or_recover([&] {
    Flight& flight = flights_[next_turn()];
    const models::Arena::Scope scope(run_.scratch());
    TensorView logits = first(logits_, std::ssize(flight.alternatives));
    if (flight.wants_logprobs()) {  // They are those of the model's own logits.
      logits.data = run_.scratch().take(logits.elements() * sizeof(float));
      copy_bytes(ctx_, logits.data, logits_.data, logits.elements() * sizeof(float));
    }
    flight.adjust(ctx_, logits, adjustments);
    draw(logits);
    land();
  });
}

void Executor::land() {
  Flight& flight = flights_[next_turn()];
  if (flight.wants_logprobs()) {
    const int64_t rows = std::ssize(flight.alternatives);
    flight.logprobs.compute(ctx_, first(logits_, rows), first(drawn_, rows),
                            first(tables_.alternatives, rows));
  }
  flight.done.record(ctx_);
  ++in_flight_;
}

std::vector<Sample> Executor::collect() {
  const Flight& flight = flights_[oldest_turn_];
  flight.done.wait();
  std::vector<Sample> samples(flight.alternatives.size());
  for (int64_t row = 0; row < std::ssize(samples); ++row) {
    samples[row].token = row_of<int32_t>(history_, oldest_turn_)[row];
    if (const std::optional<int> wanted = flight.alternatives[row])
      samples[row].logprobs = flight.logprobs.read(row, *wanted);
  }
  oldest_turn_ = (oldest_turn_ + 1) % kTurns;
  --in_flight_;
  return samples;
}

}  // namespace qmill::engine
