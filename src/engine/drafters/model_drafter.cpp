#include "engine/drafters/model_drafter.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "base/rows.h"

namespace qmill::engine {
namespace {

uint64_t extended(uint64_t hash, std::span<const int32_t> page) {
  const std::string_view bytes(reinterpret_cast<const char*>(page.data()), page.size_bytes());
  return hash * 0x9E3779B97F4A7C15 + std::hash<std::string_view>()(bytes);
}

}  // namespace

std::vector<models::StateSpec> ModelDrafter::states(KvType kv_type) const {
  std::vector<models::StateSpec> specs = decoder_.states(kv_type);
  for (models::StateSpec& spec : specs) {
    // Catching up needs the pages that the target has left behind its window.
    if (auto* kv = std::get_if<models::PagedKv>(&spec)) kv->window = 0;
  }
  return specs;
}

void ModelDrafter::catch_up(models::Runner& run, const Drafting& drafting, int index,
                            const Row& row) {
  const Sequence& sequence = *row.sequence;
  const std::vector<int32_t>& pages = sequence.tables[0].pages;
  // A round's first pass brings the last token before it, so the cache stays one short.
  int done = std::max(sequence.drafted_length - 1, 0);
  const int end = sequence.length - 1;

  Progress& own = progress_[sequence.slot];
  if (sequence.drafted_length == 0) own = {};
  for (; own.pages < end / kPageTokens; ++own.pages) {
    const int first = own.pages * kPageTokens;
    own.hash = extended(own.hash, row.text.subspan(first, kPageTokens));
    const bool is_filled = std::exchange(contents_[pages[own.pages]], own.hash) == own.hash;
    if (is_filled && done >= first) done = std::max(done, first + kPageTokens);
  }
  for (const int32_t page : std::span(pages).subspan(own.pages)) contents_.erase(page);

  for (; done < end; done += chunk_)
    prefill(run, drafting, index, sequence.slot, done, std::min(chunk_, end - done));
}

void ModelDrafter::measure_catching_up(models::Runner& run, const Drafting& drafting) const {
  const int context = static_cast<int>(drafting.args.texts.shape[1]) - 1;
  prefill(run, drafting, 0, 0, 0, std::min(chunk_, context));
}

void ModelDrafter::prefill(models::Runner& run, const Drafting& drafting, int index, int slot,
                           int first, int count) const {
  const models::Arena::Scope scope(run.scratch());
  const int32_t starts_and_length[] = {0, count, first + count};
  const TensorView words = run.upload(starts_and_length);
  std::vector<models::BlockState> states = drafting.states;
  for (models::BlockState& state : states) {
    SequenceBatch& batch = state.paged_batch;
    if (!batch.page_table.present()) continue;
    batch = {.lengths = words.slice(0, 2, 1),
             .page_table = batch.page_table.slice(0, index, 1),
             .row_starts = words.slice(0, 0, 2),
             .max_new_tokens = count};
  }
  forward(run, states, drafting.list(row_of<int32_t>(drafting.args.texts, slot) + first, count));
}

TensorView ModelDrafter::forward(models::Runner& run, std::span<const models::BlockState> states,
                                 const TensorView& ids) const {
  const TensorView residual =
      run.scratch().tensor(DType::kF32, {ids.shape[0], decoder_.config().hidden});
  decoder_.embed(run, ids, residual);
  decoder_.run_blocks(run, states, ids, residual);
  return residual;
}

void ModelDrafter::propose(models::Runner& run, const Drafting& drafting, int place) const {
  const models::Arena::Scope scope(run.scratch());
  const int64_t rows = drafting.args.rows, width = decoder_.config().hidden;
  std::vector<models::BlockState> states = drafting.states_at(place);
  TensorView last;
  if (place > 0) {
    last = forward(run, states, drafting.ids_at(place));
  } else {
    // If the round before accepted all its drafts, this model has not yet seen the last of them.
    Round& round = *drafting.args.round;
    for (models::BlockState& state : states) {
      state.paged_batch.row_starts = drafting.list(round.pair_starts, rows + 1);
      state.paged_batch.max_new_tokens = 2;
    }
    const TensorView pairs = forward(run, states, drafting.list(round.pair_ids, 2 * rows));
    last = TensorView::contiguous(pairs.data, pairs.dtype, pairs.device, {rows, 2 * width})
               .slice(1, width, width);
  }
  const TensorView logits = run.scratch().tensor(DType::kF32, {rows, decoder_.config().vocab});
  decoder_.project(run, last, logits);
  drafting.draw(run, place, logits);
}

}  // namespace qmill::engine
