#include "engine/device_state.h"

#include <algorithm>
#include <utility>

#include "base/rows.h"
#include "runtime/runtime.h"

namespace qmill::engine {
namespace {

/// Bounds a shift's workspace. Tokens only move down, so no piece overwrites a later one's sources.
constexpr int kShiftedTokens = 2048;

}  // namespace

DeviceState::DeviceState(Stages& stages, std::span<models::Arena> arenas, const Networks& networks,
                         KvType kv_type, const Limits& limits)
    : stages_(stages),
      networks_(networks),
      specs_(networks.states(kv_type)),
      states_(specs_.size()) {
  std::vector<int64_t> floats(stages.size());
  for (size_t i = 0; i < specs_.size(); ++i) {
    if (const auto* state = std::get_if<models::RecurrentState>(&specs_[i]))
      floats[networks.stage_of(i)] += state->floats;
  }
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    recurrent_.push_back(arenas[stage].tensor(
        DType::kF32, {limits.sequences + limits.snapshots, std::exchange(floats[stage], 0)}));
  }
  for (size_t i = 0; i < specs_.size(); ++i) {
    const size_t stage = networks.stage_of(i);
    if (const auto* kv = std::get_if<models::PagedKv>(&specs_[i])) {
      states_[i].page_group = limits.group_of(kv->window);
      const auto pages = [&] {
        return KvPages{
            arenas[stage].tensor(cache_dtype(kv->type),
                                 {limits.groups[states_[i].page_group].pages, kv->kv_heads,
                                  kPageTokens, cache_row_width(kv->type, kv->head_dim)}),
            kv->type};
      };
      states_[i].cache = {pages(), pages(), kv->head_dim};
      if (const TensorView& keys = states_[i].cache.keys.data; kv->window == 0) {
        const auto page_bytes = keys.strides[0] * static_cast<int64_t>(size_of(keys.dtype));
        token_bytes_ = std::max(token_bytes_, 2 * page_bytes / kPageTokens);
      }
    } else if (const auto* state = std::get_if<models::RecurrentState>(&specs_[i])) {
      states_[i].recurrent =
          recurrent_[stage].slice(1, floats[stage], state->floats).slice(0, 0, limits.sequences);
      floats[stage] += state->floats;
    }
  }
}

std::span<const models::BlockState> DeviceState::for_step(const StepTables& tables,
                                                          const StepShape& shape, bool settled) {
  const auto rows = [&](const TensorView& table) { return table.slice(0, 0, shape.rows); };
  const auto starts = [&](int first) {
    return shape.decodes() ? TensorView{}
                           : tables.row_starts.slice(0, first, shape.rows + 1 - first);
  };
  for (size_t i = 0; i < specs_.size(); ++i) {
    if (std::holds_alternative<models::PagedKv>(specs_[i])) {
      states_[i].paged_batch = {.lengths = rows(tables.lengths),
                                .page_table = rows(tables.page_tables[states_[i].page_group]),
                                .row_starts = starts(0),
                                .settled = settled,
                                .max_new_tokens = shape.decodes() ? 0 : shape.longest_row};
      if (shape.shares_prefixes && states_[i].page_group == 0 && tables.shared_prefixes.present())
        states_[i].paged_batch.shared_prefixes = tables.shared_prefixes.slice(1, 0, shape.rows);
    } else if (const auto* borrowed = std::get_if<models::BorrowedKv>(&specs_[i])) {
      states_[i] = states_[i - borrowed->distance];
      states_[i].paged_batch.settled = false;  // The lender writes the cache in this very step.
    } else if (std::holds_alternative<models::RecurrentState>(specs_[i])) {
      states_[i].recurrent_batch = {
          .ends = starts(1), .slots = rows(tables.slots), .resumed = rows(tables.resumed)};
    }
  }
  return states_;
}

void DeviceState::copy(std::span<const StateCopy> copies) const {
  for (size_t stage = 0; stage < stages_.size(); ++stage) {
    const TensorView& rows = recurrent_[stage];
    for (const auto& [from, to] : copies) {
      copy_bytes(stages_[stage], row_of<float>(rows, to), row_of<float>(rows, from),
                 rows.shape[1] * sizeof(float));
    }
  }
}

void DeviceState::shift(const Sequence& sequence, int first, int count) const {
  for (size_t stage = 0; stage < stages_.size(); ++stage) shift_on(stage, sequence, first, count);
}

void DeviceState::shift_on(size_t stage, const Sequence& sequence, int first, int count) const {
  Context& ctx = stages_[stage];
  const int moved = sequence.length - first - count;
  if (moved == 0) return;
  std::vector<int32_t> indices;  // Each token's place in the cache, then the shifts.
  for (int token = 0; token < sequence.length; ++token) {
    indices.push_back(sequence.tables[0].pages[token / kPageTokens] * kPageTokens +
                      token % kPageTokens);
  }
  indices.insert(indices.end(), kShiftedTokens, -count);
  const Buffer memory(ctx.device(), std::span(indices).size_bytes());
  const TensorView column = memory.view(DType::kI32, {std::ssize(indices), 1});
  const TensorView list = memory.view(DType::kI32, {std::ssize(indices)});

  std::vector<MoveCacheArgs> moves;
  size_t workspace_bytes = 0;
  for (size_t i = 0; i < specs_.size(); ++i) {
    if (networks_.stage_of(i) != stage) continue;
    const auto* kv = std::get_if<models::PagedKv>(&specs_[i]);
    for (int done = 0; kv != nullptr && done < moved; done += kShiftedTokens) {
      const int tokens = std::min(kShiftedTokens, moved - done);
      moves.push_back({.cache = states_[i].cache,
                       .from = column.slice(0, first + count + done, tokens),
                       .to = list.slice(0, first + done, tokens),
                       .rope = kv->rope,
                       .shifts = list.slice(0, sequence.length, tokens)});
      workspace_bytes = std::max(workspace_bytes, move_cache_workspace_bytes(ctx, moves.back()));
    }
  }
  const Buffer workspace(ctx.device(), workspace_bytes);
  copy_bytes(ctx, memory.data(), indices.data(), memory.bytes());
  for (const MoveCacheArgs& move : moves) move_cache(ctx, move, workspace.workspace());
  synchronize(ctx);
}

}  // namespace qmill::engine
