#include "plan/attention/preparation.h"

namespace qmill::attn {

Preparation Preparation::of(const Rope& rope, const TensorView& positions, const KvCache& cache,
                            const HeadNorm& norm) {
  const auto [first, second] = rope.sections;
  const bool sectioned = positions.rank == 2 && positions.shape[1] == 3;
  Preparation steps{};
  steps.frequencies = data_of<RopeFrequency>(rope.frequencies);
  steps.rotated_pairs = rope.pairs();
  steps.amplitude = rope.amplitude;
  steps.pairing = rope.pairing;
  steps.section_ends[0] = sectioned ? first : kMaxHeadDim;
  steps.section_ends[1] = sectioned ? first + second : kMaxHeadDim;
  steps.positions = data_of<int>(positions);
  steps.positions_stride = positions.strides[0];
  steps.query_factors = data_of<float>(rope.query_factors);
  steps.last_query_factor = static_cast<int>(rope.query_factors.shape[0] - 1);
  steps.fixed_scales[kKeyMember] = cache.keys.fixed_scale;
  steps.fixed_scales[kValueMember] = cache.values.fixed_scale;
  steps.mixed_pairs = rope.hadamard ? rope.pairs() & -rope.pairs() : 0;
  steps.norm_eps = norm.eps;
  steps.norms[kKeyMember] = data_of<float>(norm.key_weight);
  steps.norms[kValueMember] = data_of<float>(norm.value_weight);
  steps.norms[kFirstQueryMember] = data_of<float>(norm.query_weight);
  return steps;
}

Preparation Preparation::of(const SelfAttentionArgs& args) {
  return of(args.rope, args.batch.rope_positions, args.cache, args.norm);
}

}  // namespace qmill::attn
