#include "models/blocks/feed_forward.h"

namespace qmill::models {

FeedForward::FeedForward(Loader& loader, const DecoderConfig& config, const BlockNames& names,
                         const LayerConfig& layer)
    : width_(config.feed_forward_of(layer)),
      gate_up_(loader, {.parts = {{names.prefix + Name{"ffn_gate", "gate_proj"}, width_},
                                  {names.prefix + Name{"ffn_up", "up_proj"}, width_}},
                        .cols = config.hidden,
                        .bias = config.feed_forward_bias,
                        .norm = names.load_input_norm(loader, config),
                        .gate = config.activation,
                        .coarsest = Precision::kInt8}),
      down_(loader, {.parts = {{names.prefix + Name{"ffn_down", "down_proj"}, config.hidden}},
                     .cols = width_,
                     .bias = config.feed_forward_bias,
                     .coarsest = Precision::kInt8}),
      output_norm_(names.load_output_norm(loader, config)) {}

void FeedForward::enqueue(Runner& run, const BlockState& /*state*/,
                          const TensorView& residual) const {
  const Arena::Scope scope(run.scratch());
  down_.add_to(run, gated(run, residual), residual, output_norm_);
}

void FeedForward::write(Runner& run, const TensorView& residual, const TensorView& y) const {
  const Arena::Scope scope(run.scratch());
  down_(run, gated(run, residual), y);
}

TensorView FeedForward::gated(Runner& run, const TensorView& residual) const {
  const TensorView result = run.scratch().tensor(run.gated_type(), {residual.shape[0], width_});
  gate_up_(run, residual, result);
  return result;
}

}  // namespace qmill::models
