// The ops that copy heads: into, out of and within a cache, and from tensor to tensor under RoPE.

#include "qmill/kv_cache.h"

#include "base/require.h"
#include "cpu/attention/attention.h"
#include "cuda/attention/attention.h"
#include "ops/cache_checks.h"
#include "runtime/dispatch.h"

namespace qmill {
namespace {

constexpr int64_t kAny = Checks::kAny;

void run(Context& ctx, const attn::Transfer& transfer) {
  if (transfer.tokens == 0 || transfer.heads == 0) return;
  dispatch(
      ctx, [&](auto& pool) { cpu::transfer(pool, transfer); },
      [&](auto& gpu) { cuda::transfer(gpu, transfer); });
}

attn::HeadPlaces places_of(const TensorView& keys, const TensorView& values) {
  attn::HeadPlaces places{};
  places.rows[0] = attn::HeadRows::of(keys);
  places.rows[1] = attn::HeadRows::of(values);
  return places;
}

/// `slots` is absent, [tokens] or [tokens, 1 or kv_heads].
attn::HeadPlaces places_of(const KvCache& cache, const TensorView& slots) {
  return {.rows = {attn::HeadRows::of(cache.keys, cache.head_dim),
                   attn::HeadRows::of(cache.values, cache.head_dim)},
          .paged = true,
          .slots = attn::data_of<int>(slots),
          .token_stride = slots.strides[0],
          .head_stride = slots.rank == 2 && slots.shape[1] > 1 ? slots.strides[1] : 0};
}

/// The number of slots.
int64_t check_slots(const char* op, const Checks& checks, const char* name, const KvCache& cache,
                    const TensorView& slots) {
  check_cache(op, checks, cache);
  checks.tensor(name, slots, {DType::kI32}, {kAny});
  check_count(op, "tokens", slots.shape[0]);
  return slots.shape[0];
}

void copy_tokens(Context& ctx, const char* op, const CacheTokensArgs& args, bool reads) {
  const Checks checks(op, ctx);
  const int64_t tokens = check_slots(op, checks, "slots", args.cache, args.slots);
  const int64_t heads = args.cache.keys.data.shape[1];
  const auto check = reads ? &Checks::output : &Checks::tensor;
  (checks.*check)("keys", args.keys, kFloatTypes, {tokens, heads, args.cache.head_dim});
  (checks.*check)("values", args.values, kFloatTypes, {tokens, heads, args.cache.head_dim});
  if (reads) checks.apart({"keys", args.keys}, {{"values", args.values}});
  attn::Transfer transfer{places_of(args.keys, args.values),
                          places_of(args.cache, args.slots),
                          2,
                          static_cast<int>(tokens),
                          static_cast<int>(heads),
                          attn::Preparation::of({}, {}, args.cache)};
  if (reads) std::swap(transfer.from, transfer.to);
  run(ctx, transfer);
}

void check_move(const MoveCacheArgs& args, const Checks& checks) {
  constexpr const char* kOp = "move_cache";
  const int64_t tokens = check_slots(kOp, checks, "to", args.cache, args.to);
  checks.tensor("from", args.from, {DType::kI32},
                {tokens, args.from.shape[1] == 1 ? 1 : args.cache.keys.data.shape[1]});
  require(args.shifts.present() == (args.rope.pairs() > 0), kOp, ": shifts and RoPE go together");
  if (args.shifts.present()) checks.tensor("shifts", args.shifts, {DType::kI32}, {tokens});
  check_rope(kOp, checks, args.rope, args.cache.head_dim, {}, tokens);
}

/// Pages like those of the cache, through which the tokens pass.
struct Interim {
  KvCache cache;
  size_t bytes = 0;

  Interim(const MoveCacheArgs& args, void* memory) : cache(args.cache) {
    for (TensorView* pages : {&cache.keys.data, &cache.values.data}) {
      const int64_t count = ceil_div<int64_t>(args.to.shape[0], kPageTokens);
      *pages = TensorView::contiguous(
          memory != nullptr ? static_cast<std::byte*>(memory) + bytes : nullptr, pages->dtype,
          pages->device, {count, pages->shape[1], kPageTokens, pages->shape[3]});
      bytes += pages->elements() * size_of(pages->dtype);
    }
  }
};

}  // namespace

void write_cache(Context& ctx, const CacheTokensArgs& args) {
  copy_tokens(ctx, "write_cache", args, false);
}
void read_cache(Context& ctx, const CacheTokensArgs& args) {
  copy_tokens(ctx, "read_cache", args, true);
}

size_t move_cache_workspace_bytes(const Context& ctx, const MoveCacheArgs& args) {
  check_move(args, Checks("move_cache", ctx, Checks::Scope::kShapes));
  return Interim(args, nullptr).bytes;
}

void move_cache(Context& ctx, const MoveCacheArgs& args, Workspace workspace) {
  const Checks checks("move_cache", ctx);
  check_move(args, checks);
  const Interim interim(args, workspace.data);
  checks.workspace(workspace, interim.bytes);
  const auto tokens = static_cast<int>(args.to.shape[0]);
  const auto heads = static_cast<int>(args.cache.keys.data.shape[1]);
  const Rope turn{.frequencies = args.rope.frequencies,
                  .pairing = args.rope.pairing,
                  .hadamard = args.rope.hadamard};
  const attn::HeadPlaces middle = places_of(interim.cache, {});
  run(ctx, {places_of(args.cache, args.from), middle, 2, tokens, heads,
            attn::Preparation::of(turn, args.shifts, args.cache)});
  run(ctx, {middle, places_of(args.cache, args.to), 2, tokens, heads, {}});
}

void rotate(Context& ctx, const RotateArgs& args) {
  constexpr const char* kOp = "rotate";
  const Checks checks(kOp, ctx);
  checks.tensor("x", args.x, kFloatTypes, {kAny, kAny, kAny});
  const int64_t tokens = args.x.shape[0];
  const int64_t heads = args.x.shape[1];
  check_count(kOp, "tokens", tokens);
  check_count(kOp, "heads", heads);
  check_head_dim(kOp, args.x.shape[2]);
  checks.output("y", args.y, kFloatTypes, {tokens, heads, args.x.shape[2]});
  require(args.positions.present(), kOp, ": positions is missing");
  require(!args.rope.query_factors.present(), kOp,
          ": rope.query_factors is for self_attention and prepare_qkv");
  check_rope(kOp, checks, args.rope, args.x.shape[2], args.positions, tokens);
  checks.apart_or_same({"y", args.y}, {"x", args.x});
  run(ctx, {places_of(args.x, args.x), places_of(args.y, args.y), 1, static_cast<int>(tokens),
            static_cast<int>(heads), attn::Preparation::of(args.rope, args.positions, {})});
}

}  // namespace qmill
