#include "engine/step_tables.h"

#include <array>
#include <bit>

#include "base/rows.h"
#include "ops/glue.h"
#include "ops/sample.h"
#include "qmill/self_attention.h"

namespace qmill::engine {

StepTables::StepTables(models::Arena& arena, const Limits& limits) {
  const size_t start = arena.used();
  const int64_t rows = limits.sequences;
  ids = arena.tensor(DType::kI32, {limits.step_tokens()});
  row_starts = arena.tensor(DType::kI32, {rows + 1});
  for (TensorView* table : {&lengths, &slots, &resumed, &drawing_tokens, &drawing_slots,
                            &draw_numbers, &alternatives, &turns}) {
    *table = arena.tensor(DType::kI32, {rows});
  }
  settings = arena.tensor(DType::kI32, {rows, kSamplingWords});
  while (page_tables.size() < limits.groups.size()) {
    page_tables.push_back(arena.tensor(DType::kI32, {rows, limits.pages_per_sequence()}));
  }
  if (!limits.groups.empty() && limits.groups[0].window == 0)
    shared_prefixes = arena.tensor(DType::kI32, {kSharedPrefixRows, rows});
  latest = arena.tensor(DType::kI32, {rows});

  const auto words = static_cast<int64_t>((arena.used() - start) / sizeof(int32_t));
  require<OutOfMemory>(words <= INT32_MAX, "the page tables of ", rows, " sequences of ",
                       limits.context, " tokens do not fit in 8 GiB");
  words_ = TensorView::contiguous(ids.data, DType::kI32, ids.device, {words});
}

int32_t StepTables::index_of(const TensorView& table, int64_t row) const {
  return static_cast<int32_t>(row_of<int32_t>(table, row) - row_of<int32_t>(words_));
}

void StepTables::set(const TensorView& table, int64_t row, std::span<const int32_t> values,
                     int first) {
  int32_t index = index_of(table, row) + first;
  if (std::equal(values.begin(), values.end(), known_.begin() + index)) return;
  for (const int32_t value : values) {
    if (std::exchange(known_[index], value) != value) patches_.push_back({index, value});
    ++index;
  }
}

void StepTables::start_patches(Context& ctx) {
  if (known_.empty()) {
    known_.resize(index_of(latest, 0));
    fill_bytes(ctx, words_.data, 0, std::span(known_).size_bytes());
  }
  patches_.clear();
}

void StepTables::write_sequences(Context& ctx, const Step& step, Staging& staging) {
  start_patches(ctx);
  int row = 0;
  for (const Row& own : step.rows) write_sequence(row++, *own.sequence);
  patch(ctx, {words_, staging.put(patches_, 2)});
}

void StepTables::write(Context& ctx, const Step& step, const StepShape& shape, int turn,
                       Staging& staging) {
  start_patches(ctx);
  write_rows(step, shape);
  spared_keys_ = 0;
  if (shape.decodes() && shape.rows > 1 && shared_prefixes.present())
    write_shared_prefixes(shape.rows);
  write_draws(step, shape, turn);
  patch(ctx, {words_, staging.put(patches_, 2)});
  note_recording(step, turn);
}

void StepTables::note_recording(const Step& step, int turn) {
  slots_in_ids_.clear();
  for (const Row& own : step.rows) {
    if (!own.draw) continue;
    const int64_t row = std::ssize(slots_in_ids_);
    ++known_[index_of(lengths, row)];
    known_[index_of(draw_numbers, row)] = static_cast<int32_t>(int64_t{own.draw->number} + 1);
    known_[index_of(turns, row)] = (turn + 1) % kTurns;
    slots_in_ids_.push_back(own.sequence->slot);
  }
}

void StepTables::write_sequence(int row, const Sequence& sequence) {
  set(slots, row, sequence.slot);
  set(resumed, row, sequence.length > 0 ? 1 : 0);
  for (size_t g = 0; g < page_tables.size(); ++g) {
    const auto& [pages, first_held] = sequence.tables[g];
    set(page_tables[g], row, std::span(pages).subspan(first_held), first_held);
  }
}

void StepTables::write_rows(const Step& step, const StepShape& shape) {
  int row = 0;
  int token = 0;
  for (const Row& own : step.rows) {
    const Sequence& sequence = *own.sequence;
    // The host does not remember ids, since it does not know those that were drawn.
    if (own.tokens == nullptr) {
      if (token >= std::ssize(slots_in_ids_) || slots_in_ids_[token] != sequence.slot) {
        patches_.push_back({~index_of(ids, token), index_of(latest, sequence.slot)});
      }
      ++token;
    } else {
      for (const int32_t id : std::span(own.tokens, own.count))
        patches_.push_back({index_of(ids, token++), id});
    }
    set(row_starts, row + 1, token);
    set(lengths, row, sequence.length + own.count);
    write_sequence(row++, sequence);
  }
  for (; row < shape.rows; ++row) {
    set(row_starts, row + 1, token);
    set(lengths, row, 0);
    set(slots, row, Sequence::kNoSlot);
  }
  // Padding that is all one token chooses the fewest experts.
  for (int end = std::exchange(used_ids_, token); token < end; ++token)
    patches_.push_back({index_of(ids, token), 0});
}

void StepTables::write_shared_prefixes(int rows) {
  const auto on_host = [&](const TensorView& table) {
    TensorView view = table.slice(0, 0, rows);
    view.data = &known_[index_of(table, 0)];
    view.device = Device::cpu();
    return view;
  };
  std::vector<int32_t> found(size_t{kSharedPrefixRows} * rows);
  spared_keys_ = find_shared_prefixes(
      on_host(page_tables[0]), on_host(lengths),
      TensorView::contiguous(found.data(), DType::kI32, Device::cpu(), {kSharedPrefixRows, rows}));
  for (size_t row = 0; row < kSharedPrefixRows; ++row)
    set(shared_prefixes, static_cast<int64_t>(row), std::span(found).subspan(row * rows, rows));
}

void StepTables::write_draws(const Step& step, const StepShape& shape, int turn) {
  int row = 0;
  const auto write = [&](int token, int slot, const Draw& draw, int wanted) {
    set(drawing_tokens, row, token);
    set(drawing_slots, row, slot);
    if (slot != Sequence::kNoSlot) set(turns, row, turn);
    set(draw_numbers, row, draw.number);
    set(settings, row, std::bit_cast<std::array<int32_t, kSamplingWords>>(draw.sampling));
    set(alternatives, row++, wanted);
  };
  int tokens = 0;
  for (const Row& own : step.rows) {
    tokens += own.count;
    if (own.draw) write(tokens - 1, own.sequence->slot, *own.draw, own.alternatives.value_or(-1));
  }
  while (row < shape.draws) write(0, Sequence::kNoSlot, {}, -1);
}

}  // namespace qmill::engine
