// Two passes. The first prepares each token: its keys and values go to the cache, and its queries
// to the workspace. The second takes four queries of a KV head at a time over their pages.

#include "cpu/attention/attention.h"

#include <cmath>
#include <numbers>
#include <numeric>
#include <span>

#include "base/require.h"
#include "cpu/attention/kernels.h"
#include "cpu/float_rows.h"
#include "plan/attention_work.h"

namespace qmill::cpu {
namespace {

const AttentionKernels& kernels_for([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if (isa >= Isa::kAvx2) return kAvx2Attention;
#endif
  return kPortableAttention;
}

void normalize(std::span<float> head, const TensorView& weight, float eps) {
  if (!weight.present()) return;
  const float squares = std::inner_product(head.begin(), head.end(), head.begin(), 0.0F);
  const float factor = 1 / std::sqrt(squares / static_cast<float>(head.size()) + eps);
  const auto* weights = static_cast<const float*>(weight.data);
  for (size_t i = 0; i < head.size(); ++i) head[i] *= factor * weights[i];
}

/// RoPE at one position.
class Rotation {
 public:
  Rotation(const Rope& rope, int position) : pairing_(rope.pairing), pairs_(rope.pairs()) {
    const auto* frequencies = static_cast<const RopeFrequency*>(rope.frequencies.data);
    for (int pair = 0; pair < pairs_; ++pair) {
      const float angle = frequencies[pair].radians_at(position);
      sin_[pair] = std::sin(angle);
      cos_[pair] = std::cos(angle);
    }
  }

  void apply(std::span<float> head) const {
    for (int pair = 0; pair < pairs_; ++pair) {
      const auto [first, second] = pair_channels(pairing_, pairs_, pair);
      const float x = head[first];
      const float y = head[second];
      head[first] = x * cos_[pair] - y * sin_[pair];
      head[second] = y * cos_[pair] + x * sin_[pair];
    }
  }

 private:
  RopePairing pairing_;
  int pairs_;
  std::array<float, kMaxHeadDim / 2> sin_;
  std::array<float, kMaxHeadDim / 2> cos_;
};

class Call {
 public:
  Call(const SelfAttentionArgs& args, Workspace workspace, const AttentionKernels& kernels)
      : args_(args),
        cache_(CacheLayout::of(args.cache)),
        batch_(BatchLayout::of(args.batch, args.tokens())),
        tiling_{cache_.kv_heads, args.heads / cache_.kv_heads, QueryRows::kRows},
        kernel_(cache_.type == DType::kF16 ? kernels.f16 : kernels.bf16),
        queries_(static_cast<float*>(workspace.data)) {}

  int64_t slots() const { return tiling_.slots(batch_.sequences, batch_.tokens); }

  void prepare(int token) const {
    const TokenPlace place = batch_.place(token);
    QueryRows::Row buffer{};  // Zeros from `head_dim` on, which pad the cache's rows.
    const std::span head = std::span(buffer).first(args_.head_dim);
    if (place.position < 0) {
      for (int h = 0; h < args_.heads; ++h) store_floats(head, args_.out, at(args_.out, token, h));
      return;
    }

    const Rotation rotation(args_.rope, place.position);
    const float scale = args_.score_scale() * std::numbers::log2e_v<float>;
    for (int h = 0; h < args_.heads; ++h) {
      const std::span query = query_of(token, h);
      load_floats(args_.qkv, at(args_.qkv, token, h), query);
      normalize(query, args_.norm.query_weight, args_.norm.eps);
      rotation.apply(query);
      for (float& value : query) value *= scale;
    }
    const std::span padded = std::span(buffer).first(cache_.width);
    const int page = batch_.page(place.sequence, place.position);
    for (int h = 0; h < cache_.kv_heads; ++h) {
      const int64_t slot = cache_.offset(page, h, place.position);
      load_floats(args_.qkv, at(args_.qkv, token, args_.heads + h), head);
      normalize(head, args_.norm.key_weight, args_.norm.eps);
      rotation.apply(head);
      store_floats(padded, args_.cache.keys, slot);
      load_floats(args_.qkv, at(args_.qkv, token, args_.heads + cache_.kv_heads + h), head);
      store_floats(padded, args_.cache.values, slot);
    }
  }

  void attend(int slot) const {
    const QueryTile tile = tiling_.tile(batch_, slot);
    if (tile.rows == 0) return;
    const auto token = [&](int row) { return (tile.first_row + row) / tiling_.group; };
    const auto head = [&](int row) {
      return tile.kv_head * tiling_.group + (tile.first_row + row) % tiling_.group;
    };

    QueryRows rows;
    for (int r = 0; r < tile.rows; ++r) {
      std::ranges::copy(query_of(token(r), head(r)), rows.queries[r].begin());
    }
    for (int position = 0; position < tile.keys; position += kPageTokens) {
      kernel_(page_view(tile, position), rows);
    }
    for (int r = 0; r < tile.rows; ++r) {
      const std::span out = std::span(rows.out[r]).first(args_.head_dim);
      for (float& value : out) value /= rows.sum[r];
      store_floats(out, args_.out, at(args_.out, token(r), head(r)));
    }
  }

 private:
  int64_t at(const TensorView& rows, int token, int head) const {
    return token * rows.strides[0] + int64_t{head} * args_.head_dim;
  }

  std::span<float> query_of(int token, int head) const {
    return {queries_ + (int64_t{token} * args_.heads + head) * args_.head_dim,
            static_cast<size_t>(args_.head_dim)};
  }

  PageView page_view(const QueryTile& tile, int position) const {
    const int64_t start = cache_.offset(batch_.page(tile.sequence, position), tile.kv_head, 0);
    PageView page{cache_.keys + start,
                  cache_.values + start,
                  cache_.width,
                  std::min(kPageTokens, tile.keys - position),
                  {}};
    for (int r = 0; r < QueryRows::kRows; ++r) {
      page.visible[r] = std::clamp(tile.keys_of(r, tiling_.group) - position, 0, page.used);
    }
    return page;
  }

  const SelfAttentionArgs& args_;
  CacheLayout cache_;
  BatchLayout batch_;
  QueryTiling tiling_;
  PageKernel kernel_;
  float* queries_;  ///< [tokens, heads, head_dim].
};

}  // namespace

size_t self_attention_workspace_bytes(const SelfAttentionArgs& args) {
  return sizeof(float) * args.out.elements();
}

std::string describe_self_attention(const ThreadPool& pool) {
  return concat(kernels_for(best_isa()).name, " on ", pool.size(), " threads");
}

void self_attention(ThreadPool& pool, const SelfAttentionArgs& args, Workspace workspace, Isa isa) {
  const Call call(args, workspace, kernels_for(isa));
  pool.run(args.tokens(), [&](int64_t token, int) { call.prepare(static_cast<int>(token)); });
  pool.run(call.slots(), [&](int64_t slot, int) { call.attend(static_cast<int>(slot)); });
}

}  // namespace qmill::cpu
