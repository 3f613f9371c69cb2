#include "cuda/attention/attention.h"

#include <numbers>

#include "cuda/attention/params.h"

namespace qmill::cuda {
namespace {

template <class T>
T* data_of(const TensorView& view) {
  return view.present() ? static_cast<T*>(view.data) : nullptr;
}

attention::Rows rows_of(const TensorView& view) { return {view.data, view.strides[0], view.dtype}; }

}  // namespace

void self_attention(const DeviceContext& ctx, const SelfAttentionArgs& args,
                    const AttentionPlan& plan, Workspace workspace) {
  auto* scratch = static_cast<std::byte*>(workspace.data);
  const attention::Params params{
      .qkv = rows_of(args.qkv),
      .out = rows_of(args.out),
      .cache = CacheLayout::of(args.cache),
      .batch = BatchLayout::of(args.batch, args.tokens()),
      .group = args.heads / args.kv_heads(),
      .head_dim = args.head_dim,
      .log2_scale = args.score_scale() * std::numbers::log2e_v<float>,
      .frequencies = data_of<RopeFrequency>(args.rope.frequencies),
      .rotated_pairs = args.rope.pairs(),
      .pairing = args.rope.pairing,
      .query_norm = data_of<float>(args.norm.query_weight),
      .key_norm = data_of<float>(args.norm.key_weight),
      .norm_eps = args.norm.eps,
      .plan = plan,
      .queries = reinterpret_cast<uint16_t*>(scratch + plan.queries_offset),
      .partials = scratch,
      .counters = ctx.counters()};

  if (plan.tile_slots > 0) {
    attention::prepare(ctx, params);
    if (plan.prefill == PrefillPath::kWgmma) {
      attention::prefill_wgmma(ctx, params);
    } else {
      attention::prefill_mma(ctx, params);
    }
  }
  if (plan.decode_units > 0) attention::decode(ctx, params);
}

}  // namespace qmill::cuda
