#include "plan/attention/problem.h"

#include <cmath>

#include "plan/attention/prefix_pass.h"

namespace qmill::attn {
namespace {

/// The stride of an axis in bytes. It is 0 for an axis of size 1, which is thereby broadcast.
int64_t stride_bytes(const TensorView& view, int axis) {
  return view.shape[axis] == 1 ? 0 : view.strides[axis] * static_cast<int64_t>(size_of(view.dtype));
}

Extents extents_of(const SequenceBounds& bounds, const HeadRows& rows) {
  return {data_of<int>(bounds.starts), data_of<int>(bounds.lengths), rows.tokens};
}

Visibility visibility_of(const AttentionMask& mask, bool causal, int heads) {
  constexpr int kCap = kMaxCount;
  const int reach = mask.window > 0 ? std::min(mask.window - 1, kCap) : kCap;
  Visibility visibility{reach, causal ? 0 : reach, mask.sink_tokens, {}};
  if (const BlockSparsity& blocks = mask.blocks; blocks.block_size > 0) {
    const int step = blocks.per_head ? std::max(1, blocks.vertical_stride / heads) : 0;
    visibility.blocks = {true, Divisor(blocks.block_size),
                         std::min(blocks.local_blocks, kCap / blocks.block_size + 1),
                         Divisor(blocks.vertical_stride), step};
  }
  return visibility;
}

ScoreTable table_of(const TensorView& view) {
  ScoreTable table{};
  table.data = data_of<std::byte>(view);
  table.last_column = static_cast<int>(view.shape[view.rank - 1] - 1);
  table.type = view.dtype;
  table.relative = view.rank == 2;
  table.head_stride = stride_bytes(view, table.relative ? 0 : 1);
  if (!table.relative) {
    table.sequence_stride = stride_bytes(view, 0);
    table.token_stride = stride_bytes(view, 2);
    table.last_token = static_cast<int>(view.shape[2] - 1);
  }
  return table;
}

Scoring scoring_of(const AttentionScores& scores, const AttentionMask& mask, int head_dim) {
  const float scale = scores.scale.value_or(1 / std::sqrt(static_cast<float>(head_dim)));
  const bool capped = scores.soft_cap > 0;
  Scoring scoring{};
  scoring.cap_scale = capped ? scale / scores.soft_cap : 0;
  scoring.log2_scale = (capped ? scores.soft_cap : scale) * kLog2E;
  scoring.alibi_slopes = data_of<float>(scores.alibi_slopes);
  scoring.sink_logits = data_of<float>(scores.sink_logits);
  for (const TensorView* view : {&scores.relative_bias, &scores.bias, &mask.keep}) {
    if (view->present() && view->elements() > 0) {
      scoring.tables[scoring.table_count++] = table_of(*view);
    }
  }
  scoring.plain = !capped && scoring.alibi_slopes == nullptr && scoring.table_count == 0;
  return scoring;
}

/// The first `heads` heads of each row of a matrix.
HeadRows heads_of(TensorView matrix, int heads, int dim) {
  matrix.rank = 3;
  matrix.shape = {matrix.shape[0], heads, dim};
  matrix.strides = {matrix.strides[0], dim, 1};
  return HeadRows::of(matrix);
}

void use_cache(Problem& problem, const KvCache& cache, const TensorView& page_table,
               const TensorView& lengths) {
  problem.keys = HeadRows::of(cache.keys, cache.head_dim);
  problem.values = HeadRows::of(cache.values, cache.head_dim);
  problem.batch.keys = {nullptr, data_of<int>(lengths),
                        static_cast<int>(page_table.shape[1] * kPageTokens)};
  problem.batch.paged = true;
  problem.batch.page_table = data_of<int>(page_table);
  problem.batch.table_stride = page_table.strides[0];
}

/// The rows of `problem.queries` are the new tokens of `batch`.
void use_new_tokens(Problem& problem, const SequenceBatch& batch) {
  problem.batch.sequences = static_cast<int>(batch.lengths.shape[0]);
  problem.batch.ragged = batch.row_starts.present();
  problem.batch.queries = {data_of<int>(batch.row_starts), nullptr,
                           problem.batch.ragged ? problem.queries.tokens : 1};
  const int rows = problem.batch.queries.limit;
  problem.batch.max_queries =
      batch.max_new_tokens > 0 ? std::min(batch.max_new_tokens, rows) : rows;
  problem.batch.settled = batch.settled;
  problem.prepares = true;
}

}  // namespace

HeadRows HeadRows::of(const TensorView& view) {
  const int token_axis = view.rank - 3;
  const auto stride = [&](int axis) {
    // An axis of size 1 gets a stride that TMA accepts.
    return view.shape[axis] == 1 ? 16 : stride_bytes(view, axis);
  };
  HeadRows rows{.data = static_cast<std::byte*>(view.data),
                .outer_stride = stride(0),
                .token_stride = stride(token_axis),
                .head_stride = stride(token_axis + 1),
                .outers = static_cast<int>(view.shape[0]),
                .tokens = static_cast<int>(view.shape[token_axis]),
                .heads = static_cast<int>(view.shape[token_axis + 1]),
                .dim = static_cast<int>(view.shape[token_axis + 2]),
                .type = view.dtype,
                .encoding = {},
                .aligned = size_of(view.dtype) == 2};
  rows.aligned &= reinterpret_cast<uintptr_t>(view.data) % 16 == 0 && rows.dim % 8 == 0;
  for (const int64_t bytes : {rows.outer_stride, rows.token_stride, rows.head_stride}) {
    rows.aligned &= bytes > 0 && bytes % 16 == 0;
  }
  return rows;
}

HeadRows HeadRows::of_head_major(TensorView view) {
  std::swap(view.shape[1], view.shape[2]);
  std::swap(view.strides[1], view.strides[2]);
  return of(view);
}

HeadRows HeadRows::of(const KvPages& pages, int head_dim) {
  HeadRows rows = of_head_major(pages.data);
  rows.dim = cache_channels(pages.type, head_dim);
  rows.encoding = pages.type;
  return rows;
}

Problem Problem::of(const AttentionArgs& args) {
  Problem problem{};
  problem.queries = HeadRows::of(args.q);
  problem.out = HeadRows::of(args.out);
  if (TensorView view = args.log_sum_exp; view.present()) {
    view.shape[view.rank++] = 1;
    problem.log_sum_exp = HeadRows::of(view);
  }
  const TensorView& starts = args.queries.starts;
  problem.batch.sequences =
      static_cast<int>(starts.present() ? starts.shape[0] - 1 : args.q.shape[0]);
  problem.batch.ragged = starts.present();
  problem.batch.queries = extents_of(args.queries, problem.queries);
  problem.batch.max_queries = problem.queries.tokens;
  if (args.page_table.present()) {
    use_cache(problem, args.cache, args.page_table, args.keys.lengths);
  } else {
    problem.keys = HeadRows::of(args.k);
    problem.values = HeadRows::of(args.v);
    problem.batch.keys = extents_of(args.keys, problem.keys);
  }
  problem.group = problem.queries.heads / problem.keys.heads;
  problem.visibility = visibility_of(args.mask, args.causal, problem.queries.heads);
  problem.scoring = scoring_of(args.scores, args.mask, problem.queries.dim);
  return problem;
}

Problem Problem::of(const SoftmaxArgs& args) {
  Problem problem{};
  problem.queries = HeadRows::of_head_major(args.x);
  problem.out = HeadRows::of_head_major(args.y);
  problem.batch.sequences = problem.out.outers;
  problem.batch.queries = {nullptr, data_of<int>(args.query_lengths), problem.out.tokens};
  problem.batch.keys = {nullptr, data_of<int>(args.key_lengths), problem.out.dim};
  problem.batch.max_queries = problem.out.tokens;
  problem.visibility = visibility_of(args.mask, args.causal, std::max(problem.out.heads, 1));
  problem.scoring = scoring_of(args.scores, args.mask, 1);
  return problem;
}

Problem Problem::of(const SelfAttentionArgs& args) {
  const SequenceBatch& batch = args.batch;
  Problem problem{};
  problem.queries = heads_of(args.qkv, args.heads, args.cache.head_dim);
  problem.queries.head_stride = static_cast<int64_t>(args.cache.head_dim * size_of(args.qkv.dtype));
  problem.out = heads_of(args.out, args.heads, args.cache.head_dim);
  use_new_tokens(problem, batch);
  use_cache(problem, args.cache, batch.page_table, batch.lengths);
  problem.appends = args.row_heads != RowHeads::kQ;
  problem.group = args.heads / args.kv_heads();
  problem.value_offset = args.row_heads == RowHeads::kQkv ? args.kv_heads() : 0;
  problem.visibility = visibility_of(args.mask, true, args.heads);
  problem.scoring = scoring_of(args.scores, args.mask, args.cache.head_dim);
  if (const TensorView& table = batch.shared_prefixes;
      table.present() && may_share_prefixes(problem)) {
    problem.batch.prefixes = {data_of<int>(table), table.strides[0], data_of<int>(batch.lengths),
                              problem.batch.sequences};
  }
  return problem;
}

Problem Problem::of(const PrepareQkvArgs& args) {
  const SequenceBatch& batch = args.batch;
  Problem problem{};
  problem.queries = HeadRows::of(args.qkv);
  problem.queries.heads -= 2 * args.kv_heads;
  problem.out = HeadRows::of(args.out);
  use_new_tokens(problem, batch);
  if (batch.page_table.present()) {
    use_cache(problem, args.cache, batch.page_table, batch.lengths);
  } else {
    problem.keys.heads = args.kv_heads;
    problem.batch.keys = {nullptr, data_of<int>(batch.lengths), kMaxCount};
  }
  problem.appends = true;
  problem.group = problem.queries.heads / args.kv_heads;
  problem.value_offset = args.kv_heads;
  return problem;
}

}  // namespace qmill::attn
