#include "plan/attention/preparation.h"

namespace qmill::attn {

Preparation Preparation::of(const SelfAttentionArgs& args) {
  const TensorView& positions = args.batch.rope_positions;
  const auto [first, second] = args.rope.sections;
  const bool sectioned = positions.present() && positions.shape[1] == 3;
  return {
      .frequencies = data_of<RopeFrequency>(args.rope.frequencies),
      .rotated_pairs = args.rope.pairs(),
      .amplitude = args.rope.amplitude,
      .pairing = args.rope.pairing,
      .section_ends = {sectioned ? first : kMaxHeadDim, sectioned ? first + second : kMaxHeadDim},
      .positions = data_of<int>(positions),
      .positions_stride = positions.strides[0],
      .query_factors = data_of<float>(args.rope.query_factors),
      .last_query_factor = static_cast<int>(args.rope.query_factors.shape[0] - 1),
      .appends = true,
      .norm_eps = args.norm.eps,
      .query_norm = data_of<float>(args.norm.query_weight),
      .key_norm = data_of<float>(args.norm.key_weight),
      .fixed_scales = {args.cache.keys.fixed_scale, args.cache.values.fixed_scale}};
}

HeadRows prepared_queries(const Problem& problem, void* data, DType type, int dim) {
  return HeadRows::of(
      TensorView::contiguous(data, type, {}, {problem.queries.tokens, problem.queries.heads, dim}));
}

}  // namespace qmill::attn
