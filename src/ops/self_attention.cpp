#include "qmill/self_attention.h"

#include <cmath>

#include "base/require.h"
#include "ops/attention_call.h"
#include "ops/cache_checks.h"

namespace qmill {
namespace {

constexpr const char* kOp = "self_attention";
constexpr int64_t kAny = Checks::kAny;

void check_batch(const SequenceBatch& batch, int64_t tokens, int heads, const Checks& checks) {
  const bool ragged = batch.row_starts.present();
  checks.tensor("batch.lengths", batch.lengths, {DType::kI32}, {ragged ? kAny : tokens});
  const int64_t sequences = batch.lengths.shape[0];
  require(sequences > 0 || tokens == 0, kOp, ": there are ", tokens, " tokens and no sequence");
  check_page_table(kOp, checks, batch.page_table, sequences);
  if (ragged) checks.tensor("batch.row_starts", batch.row_starts, {DType::kI32}, {sequences + 1});
  check_count(kOp, "tokens", tokens);
  check_count(kOp, "sequences", sequences);
  check_count(kOp, "heads in the batch", sequences * heads);
}

void check_transforms(const SelfAttentionArgs& args, const Checks& checks) {
  check_rope(kOp, checks, args.rope, args.cache.head_dim, args.batch.rope_positions, args.tokens());
  require(!args.rope.hadamard || is_quantized(args.cache.keys.type), kOp,
          ": RoPE's Hadamard transform is for a quantized cache");
  const HeadNorm& norm = args.norm;
  if (norm.query_weight.present()) {
    checks.tensor("norm.query_weight", norm.query_weight, {DType::kF32}, {args.cache.head_dim});
  }
  if (norm.key_weight.present()) {
    checks.tensor("norm.key_weight", norm.key_weight, {DType::kF32}, {args.cache.head_dim});
  }
  if (!norm.query_weight.present() && !norm.key_weight.present()) return;
  // With 0, a head of zeros would put NaN into the cache.
  require(std::isnormal(norm.eps) && norm.eps > 0, kOp, ": norm.eps is ", norm.eps,
          ", and must be positive");
}

AttentionCall checked(const SelfAttentionArgs& args, const Checks& checks) {
  check_cache(kOp, checks, args.cache);
  require(args.heads > 0 && args.heads % args.kv_heads() == 0, kOp, ": heads is ", args.heads,
          ", and must be a positive multiple of the cache's ", args.kv_heads(), " KV heads");
  const int64_t out_cols = int64_t{args.heads} * args.cache.head_dim;
  const int64_t qkv_cols = out_cols + int64_t{2} * args.kv_heads() * args.cache.head_dim;
  check_count(kOp, "channels in a row", qkv_cols);
  checks.tensor("qkv", args.qkv, kFloatTypes, {kAny, qkv_cols});
  checks.output("out", args.out, kFloatTypes, {args.tokens(), out_cols});
  check_batch(args.batch, args.tokens(), args.heads, checks);
  check_transforms(args, checks);
  const ScoreShape shape{args.sequences(), args.heads, kAny, kAny};
  check_mask(kOp, checks, args.mask, true, shape);
  check_scores(kOp, checks, args.scores, shape);
  checks.apart({"out", args.out}, {{"qkv", args.qkv},
                                   {"bias", args.scores.bias},
                                   {"cache.keys", args.cache.keys.data},
                                   {"cache.values", args.cache.values.data}});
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
  checked(args, Checks(kOp, ctx)).run(ctx, workspace);
}

}  // namespace qmill
