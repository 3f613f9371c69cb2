#include "ops/self_attention.h"

#include <cmath>
#include <string>

#include "base/require.h"
#include "ops/attention_call.h"

namespace qmill {
namespace {

constexpr const char* kOp = "self_attention";
constexpr int64_t kAny = Checks::kAny;

void check_contiguous(std::string_view name, const TensorView& view) {
  int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; stride *= view.shape[axis--]) {
    require(view.shape[axis] == 1 || view.strides[axis] == stride, kOp, ": ", name,
            " must be contiguous, and axis ", axis, " of ", view, " has stride ",
            view.strides[axis]);
  }
}

void check_pages(const char* name, const KvPages& pages, int64_t count, int64_t kv_heads,
                 int head_dim, const Checks& checks) {
  checks.tensor(name, pages.data, {cache_dtype(pages.type)},
                {count, kv_heads, kPageTokens, cache_row_width(pages.type, head_dim)});
  require(pages.data.elements() > 0, kOp, ": ", name, " is ", pages.data,
          ", and must not be empty");
  check_contiguous(name, pages.data);
  require(pages.fixed_scale == 0 || (is_quantized(pages.type) && std::isnormal(pages.fixed_scale) &&
                                     pages.fixed_scale > 0),
          kOp, ": ", name, " has the fixed scale ", pages.fixed_scale,
          ", which must be positive and needs a quantized type");
}

void check_cache(const KvCache& cache, int head_dim, const Checks& checks) {
  const auto& [keys, values] = cache;
  check_pages("cache.keys", keys, kAny, kAny, head_dim, checks);
  check_pages("cache.values", values, keys.data.shape[0], keys.data.shape[1], head_dim, checks);
  require(keys.type == values.type || (is_quantized(keys.type) && is_quantized(values.type)), kOp,
          ": the keys and the values may differ in type only if both are quantized");
  check_count(kOp, "pages", keys.data.shape[0]);
  check_count(kOp, "KV heads", keys.data.shape[1]);
}

void check_batch(const SequenceBatch& batch, int64_t tokens, int heads, const Checks& checks) {
  const bool ragged = batch.row_starts.present();
  checks.tensor("batch.lengths", batch.lengths, {DType::kI32}, {ragged ? kAny : tokens});
  const int64_t sequences = batch.lengths.shape[0];
  require(sequences > 0 || tokens == 0, kOp, ": there are ", tokens, " tokens and no sequence");
  checks.tensor("batch.page_table", batch.page_table, {DType::kI32}, {sequences, kAny});
  require(batch.page_table.shape[1] > 0, kOp, ": batch.page_table has no columns");
  if (ragged) checks.tensor("batch.row_starts", batch.row_starts, {DType::kI32}, {sequences + 1});
  check_count(kOp, "tokens", tokens);
  check_count(kOp, "sequences", sequences);
  check_count(kOp, "heads in the batch", sequences * heads);
  check_count(kOp, "columns in the page table", batch.page_table.shape[1]);
  check_count(kOp, "positions in a row of the page table", batch.page_table.shape[1] * kPageTokens);
}

void check_positions(const SelfAttentionArgs& args, const Checks& checks) {
  const TensorView& positions = args.batch.rope_positions;
  const bool sectioned = positions.present() && positions.shape[1] == 3;
  if (positions.present()) {
    checks.tensor("batch.rope_positions", positions, {DType::kI32},
                  {args.tokens(), sectioned ? 3 : 1});
    require(args.rope.pairs() > 0, kOp, ": batch.rope_positions needs RoPE");
  }
  const auto [first, second] = args.rope.sections;
  require(first >= 0 && second >= 0 && first <= args.rope.pairs() - second, kOp,
          ": RoPE's sections have ", first, " and ", second, " of its ", args.rope.pairs(),
          " pairs");
  require(!sectioned || first + second > 0, kOp, ": three positions a token need RoPE's sections");
  if (const TensorView& factors = args.rope.query_factors; factors.present()) {
    checks.tensor("rope.query_factors", factors, {DType::kF32}, {kAny});
    require(factors.shape[0] > 0, kOp, ": rope.query_factors is empty");
    check_count(kOp, "query factors", factors.shape[0]);
  }
}

void check_transforms(const SelfAttentionArgs& args, const Checks& checks) {
  if (const TensorView& frequencies = args.rope.frequencies; frequencies.present()) {
    checks.tensor("rope.frequencies", frequencies, {DType::kI32}, {kAny, 2});
    check_contiguous("rope.frequencies", frequencies);
    require(frequencies.shape[0] <= args.head_dim / 2, kOp, ": RoPE has ", frequencies.shape[0],
            " pairs, and a head has ", args.head_dim, " channels");
  }
  require(std::isfinite(args.rope.amplitude), kOp, ": rope.amplitude is ", args.rope.amplitude,
          ", and must be finite");
  const HeadNorm& norm = args.norm;
  if (norm.query_weight.present()) {
    checks.tensor("norm.query_weight", norm.query_weight, {DType::kF32}, {args.head_dim});
  }
  if (norm.key_weight.present()) {
    checks.tensor("norm.key_weight", norm.key_weight, {DType::kF32}, {args.head_dim});
  }
  require(std::isfinite(norm.eps) && norm.eps >= 0, kOp, ": norm.eps is ", norm.eps,
          ", and must not be negative");
}

void check_cache_addresses(const KvCache& cache) {
  const void* keys = cache.keys.data.data;
  const void* values = cache.values.data.data;
  for (const void* data : {keys, values}) {
    require(reinterpret_cast<uintptr_t>(data) % 16 == 0, kOp, ": the cache is at ", data,
            ", and must be aligned to 16 bytes");
  }
  require(keys != values, kOp, ": the keys and the values share their pages");
}

AttentionCall checked(const SelfAttentionArgs& args, const Checks& checks) {
  require(args.head_dim > 0 && args.head_dim <= kMaxHeadDim, kOp, ": head_dim is ", args.head_dim,
          ", and must be between 1 and ", kMaxHeadDim);
  check_cache(args.cache, args.head_dim, checks);
  require(args.heads > 0 && args.heads % args.kv_heads() == 0, kOp, ": heads is ", args.heads,
          ", and must be a positive multiple of the cache's ", args.kv_heads(), " KV heads");
  const int64_t out_cols = int64_t{args.heads} * args.head_dim;
  const int64_t qkv_cols = out_cols + int64_t{2} * args.kv_heads() * args.head_dim;
  check_count(kOp, "channels in a row", qkv_cols);
  checks.tensor("qkv", args.qkv, kFloatTypes, {kAny, qkv_cols});
  checks.output("out", args.out, kFloatTypes, {args.tokens(), out_cols});
  check_batch(args.batch, args.tokens(), args.heads, checks);
  check_transforms(args, checks);
  check_positions(args, checks);
  const ScoreShape shape{args.sequences(), args.heads, kAny, kAny};
  check_mask(kOp, checks, args.mask, true, shape);
  check_scores(kOp, checks, args.scores, shape);
  return {kOp, attn::Problem::of(args), attn::Preparation::of(args), args.path};
}

}  // namespace

size_t self_attention_workspace_bytes(const Context& ctx, const SelfAttentionArgs& args) {
  return checked(args, Checks(kOp, ctx, Checks::Scope::kShapes)).workspace_bytes(ctx);
}

std::string describe_self_attention(const Context& ctx, const SelfAttentionArgs& args) {
  return checked(args, Checks(kOp, ctx, Checks::Scope::kShapes)).describe(ctx);
}

void self_attention(Context& ctx, const SelfAttentionArgs& args, Workspace workspace) {
  const AttentionCall call = checked(args, Checks(kOp, ctx));
  check_cache_addresses(args.cache);
  call.run(ctx, workspace);
}

}  // namespace qmill
