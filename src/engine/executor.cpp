#include "engine/executor.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace qmill::engine {
namespace {

/// Logits for every token are made this many rows at a time: 131 MB for Llama 3's vocabulary.
constexpr int kLogitRows = 256;

TensorView first(const TensorView& view, int64_t rows) { return view.slice(0, 0, rows); }

}  // namespace

StepMemory::StepMemory(models::Arena& arena, const models::DecoderConfig& config,
                       const Limits& limits)
    : ids(arena.tensor(DType::kI32, {limits.pass_tokens()})),
      step(arena.tensor(DType::kI32, {1})),
      lengths(arena.tensor(DType::kI32, {limits.sequences})),
      page_table(arena.tensor(DType::kI32, {limits.sequences, limits.pages_per_sequence()})),
      row_starts(arena.tensor(DType::kI32, {limits.sequences + 1})),
      last_rows(arena.tensor(DType::kI32, {limits.sequences})),
      slots(arena.tensor(DType::kI32, {limits.sequences})),
      resumed(arena.tensor(DType::kI32, {limits.sequences})),
      settings(arena.tensor(DType::kI32, {limits.sequences, kSamplingWords})),
      residual(arena.tensor(DType::kF32, {limits.pass_tokens(), config.hidden})),
      last_hidden(arena.tensor(DType::kF32, {limits.sequences, config.hidden})),
      logits(arena.tensor(
          DType::kF32,
          {std::max(limits.sequences, std::min(limits.chunk, kLogitRows)), config.vocab})) {}

Executor::Executor(Context& ctx, const models::Decoder& network, const Limits& limits,
                   KvType kv_type, models::Arena arena, models::Arena& cache,
                   const TensorView& history)
    : ctx_(ctx),
      network_(network),
      limits_(limits),
      run_(ctx, arena),
      memory_(run_.scratch(), network.config(), limits),
      history_(history) {
  for (const models::StateSpec& spec : network.states(kv_type)) {
    models::BlockState& state = states_.emplace_back();
    if (const auto* kv = std::get_if<models::PagedKv>(&spec)) {
      const auto pages = [&] {
        const int width = cache_row_width(kv->type, kv->head_dim);
        return KvPages{
            cache.tensor(cache_dtype(kv->type), {limits.pages, kv->kv_heads, kPageTokens, width}),
            kv->type};
      };
      state.cache = caches_.emplace_back(KvCache{pages(), pages(), kv->head_dim});
      ropes_.push_back(kv->rope);
    } else if (const auto* recurrent = std::get_if<models::RecurrentState>(&spec)) {
      state.recurrent = cache.tensor(DType::kF32, {limits.sequences, recurrent->floats});
    }
  }
  if (!arena.measuring()) fill_bytes(ctx, memory_.step.data, 0, sizeof(int32_t));
}

size_t Executor::measure() {
  forward(limits_.pass_tokens(), limits_.sequences,
          memory_.row_starts.first(limits_.sequences + 1));
  project(first(memory_.residual, memory_.logits.shape[0]));
  decode_ops(limits_.sequences);
  return run_.scratch().peak();
}

TensorView Executor::forward(int64_t tokens, int64_t sequences, const TensorView& row_starts) {
  // Without `row_starts` this starts a graph, so all earlier work has ended.
  const SequenceBatch batch{.lengths = memory_.lengths.first(sequences),
                            .page_table = memory_.page_table.first(sequences),
                            .row_starts = row_starts,
                            .settled = !row_starts.present()};
  const TensorView residual = first(memory_.residual, tokens);
  const RecurrentBatch recurrent{
      .ends = row_starts.present() ? row_starts.slice(0, 1, sequences) : TensorView{},
      .slots = memory_.slots.first(sequences),
      .resumed = memory_.resumed.first(sequences)};
  for (models::BlockState& state : states_) {
    state.paged_batch = batch;
    state.recurrent_batch = recurrent;
  }
  network_.embed(run_, first(memory_.ids, tokens), residual);
  network_.run_blocks(run_, states_, residual);
  return residual;
}

void Executor::project(const TensorView& hidden) {
  network_.project(run_, hidden, first(memory_.logits, hidden.shape[0]));
}

void Executor::sample_and_advance(int64_t rows) {
  const TensorView tokens = first(memory_.ids, rows);
  const TensorView lengths = memory_.lengths.first(rows);
  run_.sample({first(memory_.logits, rows), memory_.settings.first(rows), lengths, tokens});
  run_.advance({tokens, lengths, memory_.step, history_.slice(1, 0, rows)});
}

void Executor::decode_ops(int64_t rows) {
  project(forward(rows, rows, {}));
  sample_and_advance(rows);
}

void Executor::write_lengths_and_settings(Batch batch) {
  std::vector<int32_t> lengths;
  std::vector<int32_t> settings;
  for (const Sequence* sequence : batch) {
    lengths.push_back(sequence->length);
    const auto words = std::bit_cast<std::array<int32_t, kSamplingWords>>(sequence->sampling);
    settings.insert(settings.end(), words.begin(), words.end());
  }
  memory_.lengths.write(ctx_, lengths);
  memory_.settings.write(ctx_, settings);
}

void Executor::write_past(int64_t row, const Sequence& sequence, int64_t past) {
  memory_.page_table.write(ctx_, sequence.pages, row);
  if (!limits_.recurrent) return;
  memory_.slots.write(ctx_, std::array{sequence.number}, row);
  memory_.resumed.write(ctx_, std::array{past > 0 ? 1 : 0}, row);
}

void Executor::decode(Batch batch, std::span<const int32_t> ids) {
  const int64_t rows = std::ssize(batch);
  const Graph& graph =
      decode_graphs_.try_emplace(rows, ctx_, [this, rows] { decode_ops(rows); }).first->second;
  copy_bytes(ctx_, memory_.ids.data, ids.data(), ids.size_bytes());
  write_lengths_and_settings(batch);
  for (int64_t row = 0; row < rows; ++row) write_past(row, *batch[row], batch[row]->length - 1);
  graph.replay(ctx_);
  memory_.lengths.note_increment(rows);
}

void Executor::sample(Batch batch) {
  write_lengths_and_settings(batch);
  sample_and_advance(std::ssize(batch));
  memory_.lengths.note_increment(std::ssize(batch));
}

TensorView Executor::run_pass(std::span<const Piece> pieces) {
  std::vector<int32_t> ids;
  std::vector<int32_t> lengths;
  std::vector<int32_t> row_starts = {0};
  for (const Piece& piece : pieces) {
    write_past(std::ssize(lengths), *piece.sequence, piece.length - std::ssize(piece.tokens));
    ids.insert(ids.end(), piece.tokens.begin(), piece.tokens.end());
    lengths.push_back(piece.length);
    row_starts.push_back(static_cast<int32_t>(ids.size()));
  }
  copy_bytes(ctx_, memory_.ids.data, ids.data(), std::span(ids).size_bytes());
  memory_.lengths.write(ctx_, lengths);
  memory_.row_starts.write(ctx_, row_starts);
  return forward(std::ssize(ids), std::ssize(pieces),
                 memory_.row_starts.first(std::ssize(row_starts)));
}

void Executor::prefill(Batch batch, std::span<const Input> inputs, float* all_logits) {
  size_t next = 0;   // The first input with tokens left,
  size_t taken = 0;  // and how many of its tokens have run.
  while (next < inputs.size()) {
    const auto first_input = static_cast<int64_t>(next);
    std::vector<Piece> pieces;
    std::vector<int32_t> last_rows;
    for (size_t rows = 0; next < inputs.size() && std::cmp_less(rows, limits_.chunk);) {
      const std::span<const int32_t> left = inputs[next].tokens.subspan(taken);
      const size_t count = std::min(left.size(), limits_.chunk - rows);
      const int length = batch[next]->length - static_cast<int>(left.size() - count);
      pieces.push_back({batch[next], left.first(count), length});
      rows += count;
      taken += count;
      if (count < left.size()) break;
      last_rows.push_back(static_cast<int32_t>(rows - 1));
      ++next;
      taken = 0;
    }

    if (all_logits != nullptr) {
      const TensorView hidden = run_pass(pieces);
      stream_logits(hidden, all_logits);
      all_logits += hidden.shape[0] * memory_.logits.shape[1];
    } else {
      const int64_t ended = std::ssize(last_rows);
      memory_.last_rows.write(ctx_, last_rows);
      run_.select_rows({run_pass(pieces), memory_.last_rows.first(ended),
                        memory_.last_hidden.slice(0, first_input, ended)});
    }
  }
  if (all_logits == nullptr) project(first(memory_.last_hidden, std::ssize(inputs)));
}

void Executor::stream_logits(const TensorView& hidden, float* out) {
  for (int64_t start = 0; start < hidden.shape[0]; start += memory_.logits.shape[0]) {
    const int64_t rows = std::min(memory_.logits.shape[0], hidden.shape[0] - start);
    project(hidden.slice(0, start, rows));
    read_logits(rows, out + start * memory_.logits.shape[1]);
  }
}

void Executor::read_logits(int64_t rows, float* out) {
  copy_bytes(ctx_, out, memory_.logits.data,
             first(memory_.logits, rows).elements() * sizeof(float));
  synchronize(ctx_);
}

}  // namespace qmill::engine
