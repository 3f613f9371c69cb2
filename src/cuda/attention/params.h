// What the attention kernels know of a call, and their launchers.
#pragma once

#include <cstdint>

#include "args/attention.h"
#include "cuda/device_context.h"
#include "plan/attention.h"
#include "plan/attention_work.h"

namespace qmill::cuda::attention {

/// A matrix of f32, f16 or bf16.
struct Rows {
  void* data;
  int64_t stride;
  DType type;
};

struct Params {
  Rows qkv;
  Rows out;
  CacheLayout cache;
  BatchLayout batch;
  int group;  ///< The query heads of one KV head.
  int head_dim;
  float log2_scale;  ///< Turns a dot product into an exponent of 2.

  const RopeFrequency* frequencies;
  int rotated_pairs;
  RopePairing pairing;
  const float* query_norm;  ///< Null without a norm.
  const float* key_norm;
  float norm_eps;

  AttentionPlan plan;
  uint16_t* queries;  ///< [kv_heads, tokens, group, cache.width], prepared for prefill.
  void* partials;     ///< [decode_units, max_splits, kDecodeHeads] results of decode blocks.
  uint32_t* counters;

  /// Sequences of one token are the decode kernel's, where it runs.
  constexpr bool decodes() const { return plan.decode_units > 0; }

  constexpr QueryTile query_tile(int slot, int tile_rows) const {
    return QueryTiling{cache.kv_heads, group, tile_rows}.tile(batch, slot, decodes() ? 2 : 1);
  }

  /// The first of the rows that `queries` has for one KV head and token.
  constexpr int query_row(int kv_head, int token) const {
    return (kv_head * batch.tokens + token) * group;
  }
  constexpr int query_row(const QueryTile& tile) const {
    return query_row(tile.kv_head, 0) + tile.first_row;
  }
};

void decode(const DeviceContext& ctx, const Params& params);
void prepare(const DeviceContext& ctx, const Params& params);
void prefill_mma(const DeviceContext& ctx, const Params& params);
void prefill_wgmma(const DeviceContext& ctx, const Params& params);

}  // namespace qmill::cuda::attention
