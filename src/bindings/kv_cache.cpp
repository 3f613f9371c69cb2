// The paged cache, RoPE and the ops on them.

#include "bindings/kv_cache.h"

#include <tvm/ffi/container/map.h>

#include "bindings/attention_rules.h"
#include "bindings/contexts.h"
#include "ops/cache_checks.h"
#include "qmill/prepare_qkv.h"
#include "qmill/self_attention.h"
#include "runtime/runtime.h"

namespace qmill::bindings {
namespace {

using Packed = ffi::Array<ffi::Any>;

TensorView view_at(const Packed& packed, int index, std::string_view name) {
  return view_of(name, packed[index].cast<OptionalTensor>());
}

/// `packed` is a `KvCache._arguments`, or empty.
KvCache cache_of(const Packed& packed) {
  if (packed.empty()) return {};
  const auto pages = [&](int first) {
    return KvPages{view_at(packed, first, "the cache"),
                   kv_type_of(packed[first + 2].cast<ffi::String>()),
                   packed[first + 4].cast<float>()};
  };
  return {pages(0), pages(1), packed[6].cast<int>()};
}

/// `packed` is a `Rope._arguments`, or empty.
Rope rope_of(const Packed& packed) {
  if (packed.empty()) return {};
  return {.frequencies = view_at(packed, 0, "RoPE's frequencies"),
          .pairing = packed[1].cast<bool>() ? RopePairing::kAdjacent : RopePairing::kHalves,
          .amplitude = packed[2].cast<float>(),
          .sections = {packed[3].cast<int>(), packed[4].cast<int>()},
          .hadamard = packed[5].cast<bool>()};
}

/// Gives one number for each token the shape [tokens, 1].
TensorView as_column(TensorView view) {
  if (view.rank == 1) view.shape[view.rank++] = 1;
  return view;
}

ffi::Tensor allocate_pages(const ffi::String& type_name, int64_t pages, int64_t kv_heads,
                           int64_t head_dim, DLDevice device) {
  const KvType type = kv_type_of(type_name);
  check_head_dim("KvCache", head_dim);
  require(pages > 0 && kv_heads > 0, "KvCache: there are ", pages, " pages of ", kv_heads,
          " heads, and both must be positive");
  check_count("KvCache", "pages", pages);
  check_count("KvCache", "KV heads", kv_heads);
  check_count("KvCache", "heads in all pages", pages * kv_heads);
  DLDataType dtype = kByte;
  if (!is_quantized(type))
    dtype = type == KvType::kF16 ? DLDataType{kDLFloat, 16, 1} : DLDataType{kDLBfloat, 16, 1};
  return allocate({pages, kv_heads, kPageTokens, cache_row_width(type, static_cast<int>(head_dim))},
                  dtype, device);
}

void check_packed_cache(const Packed& packed) {
  const KvCache cache = cache_of(packed);
  check_cache("KvCache", Checks("KvCache", cache.keys.data.device), cache);
}

decltype(RopeConfig::scaling) scaling_of(const ffi::String& kind,
                                         const ffi::Map<ffi::String, double>& settings) {
  const auto get = [&](const char* key) { return settings.at(key); };
  if (kind == "default") return {};
  if (kind == "linear") return LinearRopeScaling{get("factor")};
  const auto context = static_cast<int64_t>(get("original_max_position_embeddings"));
  if (kind == "llama3")
    return Llama3RopeScaling{get("factor"), get("low_freq_factor"), get("high_freq_factor"),
                             context};
  if (kind == "dynamic")
    return DynamicRopeScaling{get("factor"), context, static_cast<int64_t>(get("length"))};
  if (kind == "longrope") return LongRopeScaling{get("factor"), context};
  return YarnRopeScaling{
      get("factor"),        context,       get("beta_fast"),     get("beta_slow"),
      get("truncate") != 0, get("mscale"), get("mscale_all_dim")};
}

/// The frequencies on `device`, and the amplitude.
Packed make_rope(int width, double base, const ffi::String& kind,
                 const ffi::Map<ffi::String, double>& settings,
                 const ffi::Array<double>& pair_factors, DLDevice device) {
  check_head_dim("Rope", width);
  const RopeConfig config{
      width, base, scaling_of(kind, settings), {pair_factors.begin(), pair_factors.end()}};
  const std::vector<RopeFrequency> frequencies = rope_frequencies(config);
  const ffi::Tensor tensor = allocate({std::ssize(frequencies), 2}, {kDLInt, 32, 1}, device);
  Context& ctx = current_context(device_of(device));
  copy_bytes(ctx, tensor.data_ptr(), frequencies.data(), std::span(frequencies).size_bytes());
  synchronize(ctx);
  return {tensor, rope_amplitude(config)};
}

void rotate_heads(const ffi::Tensor& x, const ffi::Tensor& y, const ffi::Tensor& positions,
                  const Packed& rope) {
  const RotateArgs args{view_of("Rope: x", x), view_of("Rope: the output", y),
                        as_column(view_of("Rope: positions", positions)), rope_of(rope)};
  Context& ctx = current_context(args.x.device);
  run_op(ctx, 0, [&](Workspace) { rotate(ctx, args); });
}

void copy_tokens(const ffi::Tensor& slots, const ffi::Tensor& keys, const ffi::Tensor& values,
                 const Packed& cache, bool reads) {
  const CacheTokensArgs args{cache_of(cache), view_of("KvCache: slots", slots),
                             view_of("KvCache: keys", keys), view_of("KvCache: values", values)};
  Context& ctx = current_context(args.cache.keys.data.device);
  run_op(ctx, 0, [&](Workspace) { reads ? read_cache(ctx, args) : write_cache(ctx, args); });
}

void move_tokens(const ffi::Tensor& from, const ffi::Tensor& to, const OptionalTensor& shifts,
                 const Packed& cache, const Packed& rope) {
  const MoveCacheArgs args{cache_of(cache), as_column(view_of("KvCache: sources", from)),
                           view_of("KvCache: targets", to), rope_of(rope),
                           view_of("KvCache: shifts", shifts)};
  Context& ctx = current_context(args.cache.keys.data.device);
  run_op(ctx, move_cache_workspace_bytes(ctx, args),
         [&](Workspace workspace) { move_cache(ctx, args, workspace); });
}

void attend_to_cache(const ffi::Tensor& q, const ffi::Tensor& out,
                     const OptionalTensor& log_sum_exp, const ffi::Tensor& page_table,
                     const ffi::Tensor& lengths, const OptionalTensor& query_starts, bool causal,
                     const Packed& cache, const Packed& packed_rules) {
  const AttentionRules rules = AttentionRules::of("attention", packed_rules);
  const AttentionArgs args{.q = view_of("attention: q", q),
                           .out = view_of("attention: the output", out),
                           .log_sum_exp = view_of("attention: the log-sum-exp", log_sum_exp),
                           .causal = causal,
                           .mask = rules.mask,
                           .scores = rules.scores,
                           .queries = {.starts = view_of("attention: query_starts", query_starts)},
                           .keys = {.lengths = view_of("attention: lengths", lengths)},
                           .cache = cache_of(cache),
                           .page_table = view_of("attention: page_table", page_table),
                           .path = rules.path};
  run_attention(current_context(args.q.device), args);
}

void append_and_attend(const ffi::Tensor& qkv, const ffi::Tensor& out,
                       const ffi::Tensor& page_table, const ffi::Tensor& lengths,
                       const OptionalTensor& row_starts, const OptionalTensor& positions,
                       const OptionalTensor& query_norm, const OptionalTensor& key_norm,
                       const OptionalTensor& query_factors, int heads, double norm_eps,
                       bool settled, int max_new_tokens, const Packed& cache, const Packed& rope,
                       const Packed& packed_rules) {
  const AttentionRules rules = AttentionRules::of("self_attention", packed_rules);
  SelfAttentionArgs args{
      .qkv = view_of("self_attention: qkv", qkv),
      .out = view_of("self_attention: the output", out),
      .heads = heads,
      .cache = cache_of(cache),
      .batch = {view_of("self_attention: lengths", lengths),
                view_of("self_attention: page_table", page_table),
                view_of("self_attention: row_starts", row_starts),
                as_column(view_of("self_attention: positions", positions)), settled,
                max_new_tokens},
      .rope = rope_of(rope),
      .norm = {view_of("self_attention: query_norm", query_norm),
               view_of("self_attention: key_norm", key_norm), static_cast<float>(norm_eps)},
      .mask = rules.mask,
      .scores = rules.scores,
      .path = rules.path};
  args.rope.query_factors = view_of("self_attention: query_factors", query_factors);
  Context& ctx = current_context(args.qkv.device);
  run_op(ctx, self_attention_workspace_bytes(ctx, args),
         [&](Workspace workspace) { self_attention(ctx, args, workspace); });
}

void prepare_heads(const ffi::Tensor& qkv, const ffi::Tensor& lengths,
                   const OptionalTensor& row_starts, const OptionalTensor& page_table,
                   const OptionalTensor& positions, const OptionalTensor& bias,
                   const OptionalTensor& query_norm, const OptionalTensor& key_norm,
                   const OptionalTensor& query_factors, const OptionalTensor& frequencies,
                   const OptionalTensor& rope_table, const OptionalTensor& out_scale,
                   const ffi::Tensor& out, int kv_heads, double norm_eps, bool caches_unrotated,
                   const Packed& cache, const Packed& rope) {
  PrepareQkvArgs args{
      .qkv = view_of("prepare_qkv: qkv", qkv),
      .kv_heads = kv_heads,
      .batch = {view_of("prepare_qkv: lengths", lengths),
                view_of("prepare_qkv: page_table", page_table),
                view_of("prepare_qkv: row_starts", row_starts),
                as_column(view_of("prepare_qkv: positions", positions))},
      .bias = view_of("prepare_qkv: bias", bias),
      .norm = {view_of("prepare_qkv: query_norm", query_norm),
               view_of("prepare_qkv: key_norm", key_norm), static_cast<float>(norm_eps)},
      .rope = rope_of(rope),
      .frequencies = view_of("prepare_qkv: frequencies", frequencies),
      .rope_table = view_of("prepare_qkv: rope_table", rope_table),
      .cache = cache_of(cache),
      .caches_unrotated = caches_unrotated,
      .out_scale = view_of("prepare_qkv: out_scale", out_scale)};
  args.out = convertible_view("prepare_qkv: out", out, args.out_bytes);
  args.rope.query_factors = view_of("prepare_qkv: query_factors", query_factors);
  Context& ctx = current_context(args.qkv.device);
  run_op(ctx, 0, [&](Workspace) { prepare_qkv(ctx, args); });
}

}  // namespace

QMILL_EXPORT(allocate_pages, allocate_pages);
QMILL_EXPORT(check_cache, check_packed_cache);
QMILL_EXPORT(make_rope, make_rope);
QMILL_EXPORT(rotate, rotate_heads);
QMILL_EXPORT(copy_cache_tokens, copy_tokens);
QMILL_EXPORT(move_cache, move_tokens);
QMILL_EXPORT(attend_to_cache, attend_to_cache);
QMILL_EXPORT(self_attention, append_and_attend);
QMILL_EXPORT(prepare_qkv, prepare_heads);

}  // namespace qmill::bindings
