#include "ops/attention.h"

#include <cmath>

#include "base/require.h"
#include "cpu/attention/attention.h"
#include "cuda/attention/attention.h"
#include "ops/checks.h"
#include "ops/context_state.h"
#include "plan/attention.h"
#include "plan/attention_work.h"

namespace qmill {
namespace {

constexpr const char* kOp = "self_attention";
constexpr int64_t kAny = Checks::kAny;

/// Kernels count rows, heads and positions in 32 bits, with room to round them up.
void check_count(const char* what, int64_t count) {
  constexpr int64_t kLimit = int64_t{1} << 30;
  require(count <= kLimit, kOp, ": there are ", count, " ", what, ", and at most ", kLimit,
          " are possible");
}

void check_contiguous(const char* name, const TensorView& view) {
  int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; stride *= view.shape[axis--]) {
    require(view.shape[axis] == 1 || view.strides[axis] == stride, kOp, ": ", name,
            " must be contiguous, and axis ", axis, " of ", view, " has stride ",
            view.strides[axis]);
  }
}

void check_cache(const KvCache& cache, int head_dim, const Checks& checks) {
  const int64_t width = cache_row_width(head_dim);
  checks.tensor("cache.keys", cache.keys, {DType::kF16, DType::kBF16},
                {kAny, kAny, kPageTokens, width});
  const int64_t pages = cache.keys.shape[0];
  const int64_t kv_heads = cache.keys.shape[1];
  checks.tensor("cache.values", cache.values, {cache.keys.dtype},
                {pages, kv_heads, kPageTokens, width});
  require(pages > 0 && kv_heads > 0, kOp, ": the cache is ", cache.keys, ", and must not be empty");
  check_count("pages", pages);
  check_count("KV heads", kv_heads);
  check_count("KV heads in all pages", pages * kv_heads);
  check_contiguous("cache.keys", cache.keys);
  check_contiguous("cache.values", cache.values);
}

void check_batch(const SequenceBatch& batch, int64_t tokens, int heads, const Checks& checks) {
  const bool ragged = batch.row_starts.present();
  checks.tensor("batch.lengths", batch.lengths, {DType::kI32}, {ragged ? kAny : tokens});
  const int64_t sequences = batch.lengths.shape[0];
  require(sequences > 0 || tokens == 0, kOp, ": there are ", tokens, " tokens and no sequence");
  checks.tensor("batch.page_table", batch.page_table, {DType::kI32}, {sequences, kAny});
  if (ragged) checks.tensor("batch.row_starts", batch.row_starts, {DType::kI32}, {sequences + 1});
  check_count("tokens", tokens);
  check_count("sequences", sequences);
  check_count("query heads in the batch", (tokens + sequences) * heads);
  check_count("columns in the page table", batch.page_table.shape[1]);
  check_count("positions in a row of the page table", batch.page_table.shape[1] * kPageTokens);
}

void check_transforms(const SelfAttentionArgs& args, const Checks& checks) {
  if (const TensorView& frequencies = args.rope.frequencies; frequencies.present()) {
    checks.tensor("rope.frequencies", frequencies, {DType::kI32}, {kAny, 2});
    check_contiguous("rope.frequencies", frequencies);
    require(frequencies.shape[0] <= args.head_dim / 2, kOp, ": RoPE has ", frequencies.shape[0],
            " pairs, and a head has ", args.head_dim, " channels");
  }
  const HeadNorm& norm = args.norm;
  if (norm.query_weight.present()) {
    checks.tensor("norm.query_weight", norm.query_weight, {DType::kF32}, {args.head_dim});
  }
  if (norm.key_weight.present()) {
    checks.tensor("norm.key_weight", norm.key_weight, {DType::kF32}, {args.head_dim});
  }
  require(std::isfinite(norm.eps) && norm.eps >= 0, kOp, ": norm.eps is ", norm.eps,
          ", and must not be negative");
  const float scale = args.score_scale();
  require(std::isnormal(scale) && scale > 0, kOp, ": scale is ", scale, ", and must be positive");
}

void check(const Context& ctx, const SelfAttentionArgs& args, const Checks& checks) {
  require(args.head_dim > 0 && args.head_dim <= kMaxHeadDim, kOp, ": head_dim is ", args.head_dim,
          ", and must be between 1 and ", kMaxHeadDim);
  check_cache(args.cache, args.head_dim, checks);
  require(args.heads > 0 && args.heads % args.kv_heads() == 0, kOp, ": heads is ", args.heads,
          ", and must be a positive multiple of the cache's ", args.kv_heads(), " KV heads");
  const int64_t out_cols = int64_t{args.heads} * args.head_dim;
  const int64_t qkv_cols = out_cols + int64_t{2} * args.kv_heads() * args.head_dim;
  check_count("channels in a row", qkv_cols);
  checks.tensor("qkv", args.qkv, kFloatTypes, {kAny, qkv_cols});
  checks.output("out", args.out, kFloatTypes, {args.tokens(), out_cols});
  check_batch(args.batch, args.tokens(), args.heads, checks);
  check_transforms(args, checks);
  require(ctx.device().is_cuda() || args.path == PrefillPath::kAuto, kOp,
          ": a path can be forced on a GPU alone");
}

void check_cache_addresses(const KvCache& cache) {
  for (const void* data : {cache.keys.data, cache.values.data}) {
    require(reinterpret_cast<uintptr_t>(data) % 16 == 0, kOp, ": the cache is at ", data,
            ", and must be aligned to 16 bytes");
  }
  require(cache.keys.data != cache.values.data, kOp, ": the keys and the values share their pages");
}

/// For a batch in host memory.
void check_batch_contents(const SelfAttentionArgs& args) {
  const auto batch = BatchLayout::of(args.batch, args.tokens());
  const auto cache = CacheLayout::of(args.cache);
  for (int index = 0; index < batch.sequences; ++index) {
    const int begin = batch.row_start(index);
    const int end = batch.row_start(index + 1);
    require(begin >= 0 && begin <= end && end <= batch.tokens, kOp, ": sequence ", index,
            " has the rows from ", begin, " to ", end, " of ", batch.tokens);
    const int length = batch.lengths[index];
    if (length == 0 || begin == end) continue;
    require(length >= end - begin, kOp, ": sequence ", index, " brings ", end - begin,
            " tokens, and its length is ", length);
    require(length <= batch.capacity, kOp, ": sequence ", index, " has length ", length,
            ", and the page table covers ", batch.capacity, " positions");
    for (int position = 0; position < length; position += kPageTokens) {
      const int page = batch.page(index, position);
      require(cache.has(page), kOp, ": sequence ", index, " names page ", page,
              ", and the cache has ", cache.pages);
    }
  }
}

AttentionPlan gpu_plan(const Context& ctx, const SelfAttentionArgs& args) {
  return plan_attention({.tokens = static_cast<int>(args.tokens()),
                         .sequences = static_cast<int>(args.sequences()),
                         .heads = args.heads,
                         .kv_heads = args.kv_heads(),
                         .head_dim = args.head_dim,
                         .ragged = args.batch.row_starts.present()},
                        args.path, ctx.state().cuda->info());
}

}  // namespace

size_t self_attention_workspace_bytes(const Context& ctx, const SelfAttentionArgs& args) {
  check(ctx, args, Checks(kOp, ctx, Checks::Scope::kShapes));
  return ctx.device().is_cuda() ? gpu_plan(ctx, args).workspace_bytes
                                : cpu::self_attention_workspace_bytes(args);
}

std::string describe_self_attention(const Context& ctx, const SelfAttentionArgs& args) {
  check(ctx, args, Checks(kOp, ctx, Checks::Scope::kShapes));
  return ctx.device().is_cuda() ? describe(gpu_plan(ctx, args))
                                : cpu::describe_self_attention(*ctx.state().pool);
}

void self_attention(Context& ctx, const SelfAttentionArgs& args, Workspace workspace) {
  const Checks checks(kOp, ctx);
  check(ctx, args, checks);
  check_cache_addresses(args.cache);
  if (args.tokens() == 0) return;
  if constexpr (kHasCuda) {
    if (ctx.device().is_cuda()) {
      const AttentionPlan plan = gpu_plan(ctx, args);
      checks.workspace(workspace, plan.workspace_bytes);
      return cuda::self_attention(*ctx.state().cuda, args, plan, workspace);
    }
  }
  checks.workspace(workspace, cpu::self_attention_workspace_bytes(args));
  check_batch_contents(args);
  cpu::self_attention(*ctx.state().pool, args, workspace);
}

}  // namespace qmill
