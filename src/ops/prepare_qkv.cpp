#include "qmill/prepare_qkv.h"

#include <cmath>

#include "base/require.h"
#include "cpu/attention/prepare.h"
#include "cuda/attention/attention.h"
#include "ops/attention_call.h"
#include "runtime/dispatch.h"

namespace qmill {
namespace {

constexpr const char* kOp = "prepare_qkv";
constexpr int64_t kAny = Checks::kAny;

void check_heads(const PrepareQkvArgs& args, const Checks& checks) {
  checks.tensor("qkv", args.qkv, kFloatTypes, {kAny, kAny, kAny});
  const int64_t all_heads = args.qkv.shape[1];
  const int64_t head_dim = args.qkv.shape[2];
  check_count(kOp, "heads", all_heads);
  check_head_dim(kOp, head_dim);
  const int64_t heads = all_heads - int64_t{2} * args.kv_heads;
  require(args.kv_heads > 0 && heads > 0 && heads % args.kv_heads == 0, kOp, ": kv_heads is ",
          args.kv_heads,
          ", and must leave a positive multiple of itself for the queries among the ", all_heads,
          " heads of qkv");
  checks.output("out", args.out, kConvertibleTypes,
                {args.qkv.shape[0], args.out.shape[1] == heads ? heads : all_heads, head_dim});
  if (args.bias.present()) checks.tensor("bias", args.bias, {DType::kF32}, {all_heads, head_dim});
  if (args.out_scale.present()) checks.tensor("out_scale", args.out_scale, {DType::kF32}, {1});
}

void check_rope_sources(const PrepareQkvArgs& args, const Checks& checks) {
  const int pairs = args.rope.pairs();
  const auto sequences = [&](const TensorView& view) {
    return view.shape[0] == 1 ? 1 : args.batch.lengths.shape[0];
  };
  if (const TensorView& frequencies = args.frequencies; frequencies.present()) {
    require(pairs > 0, kOp, ": frequencies needs RoPE");
    checks.tensor("frequencies", frequencies, {DType::kF32}, {sequences(frequencies), pairs});
  }
  if (const TensorView& table = args.rope_table; table.present()) {
    require(pairs > 0, kOp, ": rope_table needs RoPE");
    checks.tensor("rope_table", table, {DType::kF32}, {sequences(table), kAny, pairs, 2});
    require(pairs == 1 || table.elements() == 0 || table.strides[2] == 2, kOp,
            ": the pairs of rope_table have stride ", table.strides[2], ", and must be contiguous");
    check_count(kOp, "positions in rope_table", table.shape[1]);
  }
}

void check_optional_cache(const PrepareQkvArgs& args, const Checks& checks) {
  const KvCache& cache = args.cache;
  const bool cached = cache.keys.data.present() || cache.values.data.present();
  require(cached == args.batch.page_table.present(), kOp, ": a cache and page_table go together");
  require(cached || !args.caches_unrotated, kOp, ": caches_unrotated needs a cache");
  if (!cached) return;
  check_cache(kOp, checks, cache);
  check_page_table(kOp, checks, args.batch.page_table, args.batch.lengths.shape[0]);
  require(cache.keys.data.shape[1] == args.kv_heads && cache.head_dim == args.qkv.shape[2], kOp,
          ": the cache has ", cache.keys.data.shape[1], " heads of ", cache.head_dim,
          " channels, and the keys are ", args.kv_heads, " of ", args.qkv.shape[2]);
}

void check_overlap(const PrepareQkvArgs& args, const Checks& checks) {
  const Checks::Named out{"out", args.out};
  const int64_t given = args.out.shape[1];
  checks.apart_or_same(out, {"qkv", args.qkv.slice(1, 0, given)});
  checks.apart(out, {{"qkv", args.qkv.slice(1, given, args.qkv.shape[1] - given)},
                     {"bias", args.bias},
                     {"frequencies", args.frequencies},
                     {"rope_table", args.rope_table},
                     {"out_scale", args.out_scale},
                     {"cache.keys", args.cache.keys.data},
                     {"cache.values", args.cache.values.data}});
}

/// What only the CPU can see.
void check_contents(attn::RowPass pass) {
  pass.batch.paged = false;  // No page is read, and one that the cache lacks is not written.
  check_batch_contents(kOp, pass);
  if (pass.frequencies == nullptr) return;
  for (int sequence = 0; sequence < pass.batch.sequences; ++sequence) {
    for (int pair = 0; pair < pass.preparation.rotated_pairs; ++pair) {
      const float frequency = pass.frequencies[sequence * pass.frequencies_stride + pair];
      require(std::isfinite(frequency), kOp, ": sequence ", sequence, " has the frequency ",
              frequency, " for pair ", pair);
    }
  }
}

}  // namespace

void prepare_qkv(Context& ctx, const PrepareQkvArgs& args) {
  const Checks checks(kOp, ctx);
  check_heads(args, checks);
  const int64_t tokens = args.qkv.shape[0];
  check_batch(kOp, checks, args.batch, tokens);
  check_head_norm(kOp, checks, args.norm, args.qkv.shape[2]);
  check_rope(kOp, checks, args.rope, args.qkv.shape[2], args.batch.rope_positions, tokens);
  check_rope_sources(args, checks);
  check_optional_cache(args, checks);
  check_overlap(args, checks);
  if (tokens == 0) return;
  const auto pass = attn::RowPass::of(args);
  dispatch(
      ctx,
      [&](auto& pool) {
        check_contents(pass);
        cpu::prepare_rows(pool, pass);
      },
      [&](auto& gpu) { cuda::prepare_rows(gpu, pass); });
}

}  // namespace qmill
