#include "qmill/self_attention.h"

#include <span>
#include <vector>

#include "base/require.h"
#include "base/rows.h"
#include "ops/attention_call.h"
#include "ops/cache_checks.h"
#include "plan/attention/prefix_pass.h"

namespace qmill {
namespace {

constexpr const char* kOp = "self_attention";
constexpr int64_t kAny = Checks::kAny;

AttentionCall checked(const SelfAttentionArgs& args, const Checks& checks) {
  check_cache(kOp, checks, args.cache);
  require(args.heads > 0 && args.heads % args.kv_heads() == 0, kOp, ": heads is ", args.heads,
          ", and must be a positive multiple of the cache's ", args.kv_heads(), " KV heads");
  const int64_t out_cols = int64_t{args.heads} * args.cache.head_dim;
  const int64_t qkv_cols =
      out_cols + int64_t{kv_members(args.row_heads)} * args.kv_heads() * args.cache.head_dim;
  check_count(kOp, "channels in a row", qkv_cols);
  checks.tensor("qkv", args.qkv, kFloatTypes, {kAny, qkv_cols});
  checks.output("out", args.out, kFloatTypes, {args.tokens(), out_cols});
  check_batch(kOp, checks, args.batch, args.tokens());
  check_page_table(kOp, checks, args.batch.page_table, args.sequences());
  if (const TensorView& table = args.batch.shared_prefixes; table.present()) {
    require(!args.batch.row_starts.present(), kOp,
            ": shared_prefixes is for one token a sequence, and so cannot go with row_starts");
    checks.tensor("batch.shared_prefixes", table, {DType::kI32},
                  {kSharedPrefixRows, args.sequences()});
  }
  check_count(kOp, "heads in the batch", args.sequences() * args.heads);
  check_head_norm(kOp, checks, args.norm, args.cache.head_dim);
  check_rope(kOp, checks, args.rope, args.cache.head_dim, args.batch.rope_positions, args.tokens());
  require(!args.rope.hadamard || is_quantized(args.cache.keys.type), kOp,
          ": RoPE's Hadamard transform is for a quantized cache");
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

int64_t find_shared_prefixes(const TensorView& page_table, const TensorView& lengths,
                             const TensorView& out) {
  constexpr const char* kFind = "find_shared_prefixes";
  static_assert(kSharedPrefixRows == attn::PrefixTable::kRows);
  const Checks checks(kFind, Device::cpu());
  checks.tensor("lengths", lengths, {DType::kI32}, {kAny});
  const int64_t sequences = lengths.shape[0];
  check_count(kFind, "sequences", sequences);
  check_page_table(kFind, checks, page_table, sequences);
  checks.output("out", out, {DType::kI32}, {kSharedPrefixRows, sequences});
  checks.apart({"out", out}, {{"page_table", page_table}, {"lengths", lengths}});

  const int64_t room = page_table.shape[1] * kPageTokens;
  std::vector<std::span<const int32_t>> pages;
  for (int64_t s = 0; s < sequences; ++s) {
    const int length = *row_of<int32_t>(lengths, s);
    require(length >= 0 && length <= room, kFind, ": sequence ", s, " has ", length,
            " keys, and there is room for ", room);
    pages.emplace_back(row_of<int32_t>(page_table, s), std::max(length - 1, 0) / kPageTokens);
  }
  return attn::pack_prefixes(pages, row_of<int32_t>(out), out.strides[0]);
}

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
