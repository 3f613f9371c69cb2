#include "ops/attention_call.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "base/require.h"
#include "cpu/attention/attention.h"
#include "cuda/attention/attention.h"
#include "plan/attention/plan.h"
#include "runtime/dispatch.h"

namespace qmill {
namespace {

void check_range(std::string_view op, const char* name, int value, int low) {
  require(value >= low && value <= attn::kMaxCount, op, ": ", name, " is ", value,
          ", and must be between ", low, " and ", attn::kMaxCount);
}

/// A tensor with an entry for each score, whose first three axes may be broadcast.
void check_score_tensor(std::string_view op, const Checks& checks, const char* name,
                        const TensorView& view, std::initializer_list<DType> types,
                        const ScoreShape& shape) {
  if (!view.present()) return;
  const auto extent = [&](int axis, int64_t full) { return view.shape[axis] == 1 ? 1 : full; };
  checks.tensor(
      name, view, types,
      {extent(0, shape.sequences), extent(1, shape.heads), extent(2, shape.queries), shape.keys});
  for (const int64_t count : {view.shape[2], view.shape[3]})
    check_count(op, "scores in a row or column", count);
}

void check_extents(std::string_view op, const char* what, const attn::Extents& extents, int index) {
  if (extents.starts != nullptr) {
    const int begin = extents.starts[index];
    const int end = extents.starts[index + 1];
    require(begin >= 0 && begin <= end && end <= extents.limit, op, ": sequence ", index,
            " has the ", what, " from ", begin, " to ", end, " of ", extents.limit);
  } else if (extents.lengths != nullptr) {
    const int length = extents.lengths[index];
    require(length >= 0 && length <= extents.limit, op, ": sequence ", index, " has ", length, " ",
            what, ", and there is room for ", extents.limit);
  }
}

void check_pages(std::string_view op, const attn::Problem& problem,
                 const attn::Sequence& sequence) {
  const auto [index, queries, keys] = sequence;
  if (keys.tokens == 0 || queries.tokens == 0) return;
  const attn::KeyChunks<kPageTokens> pages(problem.visibility, sequence.position(0),
                                           keys.tokens - 1, keys.tokens);
  for (int number = 0; number < pages.count(); ++number) {
    const int page = problem.batch.key_outer(sequence, pages.start(number));
    require(problem.keys.has(page), op, ": sequence ", index, " names page ", page,
            ", and the cache has ", problem.keys.outers);
  }
}

/// Whether each pack's members start with its prefix, and no other sequence counts on a pack.
bool is_true_of(const attn::PrefixTable& table, const attn::Batch& batch) {
  const auto row = [&](attn::PrefixTable::Row which) {
    return std::span(table.row(which), table.sequences);
  };
  const attn::Extents packs{row(table.kPackStarts).data(), nullptr, table.sequences};
  const auto pages = [&](int sequence) { return batch.page_table + sequence * batch.table_stride; };
  int members = 0;
  for (int pack = 0; pack < table.packs(); ++pack) {
    const auto [first, count] = packs.span(pack);
    const int keys = row(table.kPackKeys)[pack];
    if (count > table.kMaxMembers || keys % kPageTokens != 0) return false;
    for (int place = first; place < first + count; ++place, ++members) {
      const int sequence = table.member(place);
      if (keys <= 0 || table.shared_keys(sequence, table.lengths[sequence]) != keys ||
          !std::equal(pages(sequence), pages(sequence) + keys / kPageTokens,
                      pages(table.member(first)))) {
        return false;
      }
    }
  }
  return std::ranges::count(row(table.kSharedKeys), 0) == table.sequences - members;
}

bool is_empty(const attn::Problem& problem) {
  return problem.batch.sequences == 0 || problem.queries.tokens == 0;
}

}  // namespace

void check_batch_contents(std::string_view op, const attn::Problem& problem) {
  const attn::Batch& batch = problem.batch;
  for (int index = 0; index < batch.sequences; ++index) {
    check_extents(op, "queries", batch.queries, index);
    check_extents(op, "keys", batch.keys, index);
    const attn::Sequence sequence = batch.sequence(index);
    const int length = sequence.keys.tokens;
    require(!problem.prepares || length == 0 || length >= sequence.queries.tokens, op,
            ": sequence ", index, " brings ", sequence.queries.tokens,
            " tokens, and its length is ", length);
    require(sequence.queries.tokens <= batch.max_queries, op, ": sequence ", index, " brings ",
            sequence.queries.tokens, " tokens, and max_new_tokens is ", batch.max_queries);
    if (batch.paged) check_pages(op, problem, sequence);
    for (const attn::ScoreTable& table :
         std::span(problem.scoring.tables, problem.scoring.table_count)) {
      require(table.relative ||
                  (sequence.keys.tokens <= table.last_column + 1 &&
                   (table.last_token == 0 || sequence.queries.tokens <= table.last_token + 1)),
              op, ": sequence ", index, " has ", sequence.queries.tokens, " x ",
              sequence.keys.tokens, " scores, and the mask or bias has ", table.last_token + 1,
              " x ", table.last_column + 1);
    }
  }
  require(!batch.prefixes.present() || is_true_of(batch.prefixes, batch), op,
          ": shared_prefixes does not describe this batch's page table and lengths");
}

void check_mask(std::string_view op, const Checks& checks, const AttentionMask& mask, bool causal,
                const ScoreShape& shape) {
  require(mask.window >= 0, op, ": window is ", mask.window, ", and must not be negative");
  check_range(op, "sink_tokens", mask.sink_tokens, 0);
  require(mask.sink_tokens == 0 || mask.window > 0, op, ": sink_tokens needs a window");
  const BlockSparsity& blocks = mask.blocks;
  check_range(op, "block_size", blocks.block_size, 0);
  check_range(op, "local_blocks", blocks.local_blocks, 0);
  check_range(op, "vertical_stride", blocks.vertical_stride, 1);
  require(blocks.block_size == 0 || causal, op, ": block sparsity needs causal attention");
  require(blocks.block_size > 0 ||
              (blocks.local_blocks == 1 && blocks.vertical_stride == 1 && !blocks.per_head),
          op, ": block sparsity needs a block_size");
  check_score_tensor(op, checks, "mask", mask.keep, {DType::kU8}, shape);
}

void check_scores(std::string_view op, const Checks& checks, const AttentionScores& scores,
                  const ScoreShape& shape) {
  const float scale = scores.scale.value_or(1);
  require(std::isnormal(scale) && scale > 0, op, ": scale is ", scale, ", and must be positive");
  require(scores.soft_cap == 0 || (scores.soft_cap > 0 && std::isnormal(scale / scores.soft_cap)),
          op, ": soft_cap is ", scores.soft_cap, ", and must be positive and finite, or 0");
  if (scores.alibi_slopes.present()) {
    checks.tensor("alibi_slopes", scores.alibi_slopes, {DType::kF32}, {shape.heads});
  }
  if (scores.sink_logits.present()) {
    checks.tensor("sink_logits", scores.sink_logits, {DType::kF32}, {shape.heads});
  }
  if (const TensorView& table = scores.relative_bias; table.present()) {
    checks.tensor("relative_bias", table, kFloatTypes, {shape.heads, Checks::kAny});
    require(table.shape[1] % 2 == 1, op, ": relative_bias is ", table,
            ", and must have an odd number of columns");
    check_count(op, "columns in relative_bias", table.shape[1]);
  }
  check_score_tensor(op, checks, "bias", scores.bias, kFloatTypes, shape);
}

size_t AttentionCall::workspace_bytes(const Context& ctx) const {
  if (ctx.device().is_cuda())
    return attn::WorkspaceLayout::of(problem, ctx.state().cuda->info()).bytes;
  require(path == AttentionPath::kAuto, op, ": a path can be forced on a GPU alone");
  return cpu::attention_workspace_bytes(*ctx.state().pool, problem);
}

std::string AttentionCall::describe(const Context& ctx) const {
  if (is_empty(problem)) return "no work";
  if (!ctx.device().is_cuda()) return cpu::describe_attention(*ctx.state().pool);
  return attn::describe(plan_attention(problem, path, ctx.state().cuda->info()));
}

void AttentionCall::run(Context& ctx, Workspace workspace) const {
  const size_t needed = workspace_bytes(ctx);
  if (is_empty(problem)) return;
  Checks(op, ctx).workspace(workspace, needed);
  dispatch(
      ctx,
      [&](auto& pool) {
        check_batch_contents(op, problem);
        cpu::attention(pool, problem, preparation, workspace);
      },
      [&](auto& gpu) {
        cuda::attention(gpu, problem, preparation, plan_attention(problem, path, gpu.info()),
                        workspace);
      });
}

}  // namespace qmill
