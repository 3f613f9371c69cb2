// The paged cache and the ops that write it.

#include "bindings/kv_cache.h"

#include <string>

#include "bindings/attention.h"
#include "bindings/contexts.h"
#include "bindings/rope.h"
#include "ops/cache_checks.h"
#include "qmill/prepare_qkv.h"
#include "qmill/self_attention.h"

namespace qmill::bindings {

template <>
void list_fields(Fields& field, KvCache& cache) {
  std::string key_type = "f16";
  std::string value_type = "f16";
  field("keys", cache.keys.data);
  field("values", cache.values.data);
  field("key_type", key_type);
  field("value_type", value_type);
  field("key_scale", cache.keys.fixed_scale);
  field("value_scale", cache.values.fixed_scale);
  field("head_dim", cache.head_dim);
  cache.keys.type = kv_type_of(key_type);
  cache.values.type = kv_type_of(value_type);
}

template <>
void list_fields(Fields& field, SequenceBatch& batch) {
  field("lengths", batch.lengths);
  field("page_table", batch.page_table);
  field("row_starts", batch.row_starts);
  field("positions", batch.rope_positions, column_of);
  field("settled", batch.settled);
  field("max_new_tokens", batch.max_new_tokens);
  field("shared_prefixes", batch.shared_prefixes);
}

template <>
void list_fields(Fields& field, HeadNorm& norm) {
  field("query_norm", norm.query_weight);
  field("key_norm", norm.key_weight);
  field("value_norm", norm.value_weight);
  field("eps", norm.eps);
}

template <>
void list_fields(Fields& field, SelfAttentionArgs& args) {
  field.belong_to("self_attention");
  field("qkv", args.qkv);
  field("out", args.out);
  field("heads", args.heads);
  field("row_heads", args.row_heads);
  field("cache", args.cache);
  field("batch", args.batch);
  field("norm", args.norm);
  field("rope", args.rope);
  field("query_factors", args.rope.query_factors);
  list_rules(field, args);
}

template <>
void list_fields(Fields& field, PrepareQkvArgs& args) {
  field.belong_to("prepare_qkv");
  field("qkv", args.qkv);
  field("out", args.out, args.out_bytes);
  field("out_scale", args.out_scale);
  field("kv_heads", args.kv_heads);
  field("cache", args.cache);
  field("caches_unrotated", args.caches_unrotated);
  field("batch", args.batch);
  field("bias", args.bias);
  field("norm", args.norm);
  field("rope", args.rope);
  field("query_factors", args.rope.query_factors);
  field("frequencies", args.frequencies);
  field("rope_table", args.rope_table);
}

template <>
void list_fields(Fields& field, CacheTokensArgs& args) {
  field.belong_to("KvCache");
  field("cache", args.cache);
  field("slots", args.slots);
  field("keys", args.keys);
  field("values", args.values);
}

template <>
void list_fields(Fields& field, MoveCacheArgs& args) {
  field.belong_to("KvCache");
  field("cache", args.cache);
  field("sources", args.from, column_of);
  field("targets", args.to);
  field("rope", args.rope);
  field("shifts", args.shifts);
}

namespace {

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

void check(const KvCache& cache) {
  check_cache("KvCache", Checks("KvCache", cache.keys.data.device), cache);
}

void write_tokens(const CacheTokensArgs& args) {
  Context& ctx = current_context(args.cache.keys.data.device);
  run_op(ctx, 0, [&](Workspace) { write_cache(ctx, args); });
}

void read_tokens(const CacheTokensArgs& args) {
  Context& ctx = current_context(args.cache.keys.data.device);
  run_op(ctx, 0, [&](Workspace) { read_cache(ctx, args); });
}

void move_tokens(const MoveCacheArgs& args) {
  Context& ctx = current_context(args.cache.keys.data.device);
  run_op(ctx, move_cache_workspace_bytes(ctx, args),
         [&](Workspace workspace) { move_cache(ctx, args, workspace); });
}

void append_and_attend(const SelfAttentionArgs& args) {
  Context& ctx = current_context(args.qkv.device);
  run_op(ctx, self_attention_workspace_bytes(ctx, args),
         [&](Workspace workspace) { self_attention(ctx, args, workspace); });
}

ffi::Array<ffi::Any> find_prefixes(const ffi::Tensor& page_table, const ffi::Tensor& lengths) {
  const TensorView counts = view_of("find_shared_prefixes: lengths", lengths);
  const ffi::Tensor out =
      allocate({kSharedPrefixRows, counts.elements()}, {kDLInt, 32, 1}, {kDLCPU, 0});
  return {out, find_shared_prefixes(view_of("find_shared_prefixes: page_table", page_table), counts,
                                    view_of("find_shared_prefixes: the output", out))};
}

void prepare_heads(const PrepareQkvArgs& args) {
  Context& ctx = current_context(args.qkv.device);
  run_op(ctx, 0, [&](Workspace) { prepare_qkv(ctx, args); });
}

}  // namespace

QMILL_EXPORT_RECORD(KvCache);
QMILL_EXPORT_RECORD(SequenceBatch);
QMILL_EXPORT_RECORD(HeadNorm);
QMILL_EXPORT_RECORD(SelfAttentionArgs);
QMILL_EXPORT_RECORD(PrepareQkvArgs);
QMILL_EXPORT_RECORD(CacheTokensArgs);
QMILL_EXPORT_RECORD(MoveCacheArgs);
QMILL_EXPORT(allocate_pages, allocate_pages);
QMILL_EXPORT(check_cache, check);
QMILL_EXPORT(write_cache, write_tokens);
QMILL_EXPORT(read_cache, read_tokens);
QMILL_EXPORT(move_cache, move_tokens);
QMILL_EXPORT(self_attention, append_and_attend);
QMILL_EXPORT(find_shared_prefixes, find_prefixes);
QMILL_EXPORT(prepare_qkv, prepare_heads);

}  // namespace qmill::bindings
