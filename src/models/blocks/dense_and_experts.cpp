#include "models/blocks/dense_and_experts.h"

namespace qmill::models {

DenseAndExperts::DenseAndExperts(Loader& loader, const DecoderConfig& config,
                                 const LayerConfig& layer, const Name& at, const BlockNames& names)
    : dense_(loader, config, {names.prefix, names.input_norm}, layer),
      experts_(loader, config, {at, at + Name{"pre_ffw_norm_2", "pre_feedforward_layernorm_2"}}),
      dense_norm_(loader, config, at + Name{"post_ffw_norm_1", "post_feedforward_layernorm_1"},
                  config.hidden),
      experts_norm_(loader, config, at + Name{"post_ffw_norm_2", "post_feedforward_layernorm_2"},
                    config.hidden),
      output_norm_(names.load_output_norm(loader, config)) {}

void DenseAndExperts::enqueue(Runner& run, const BlockState& /*state*/,
                              const TensorView& residual) const {
  const Arena::Scope scope(run.scratch());
  const auto rows = [&] {
    return run.scratch().tensor(DType::kF32, {residual.shape[0], residual.shape[1]});
  };
  const TensorView dense = rows(), mixed = rows();
  dense_.write(run, residual, dense);
  experts_.compute(run, residual, mixed, /*accumulate=*/false);
  run.add_normed_sum({.first = dense,
                      .second = mixed,
                      .residual = residual,
                      .first_weight = dense_norm_.weight,
                      .second_weight = experts_norm_.weight,
                      .weight = output_norm_.weight,
                      .eps = output_norm_.eps,
                      .scale = output_norm_.residual_scale});
}

}  // namespace qmill::models
