#include "models/blocks/experts.h"

namespace qmill::models {

Experts::Experts(Loader& loader, const DecoderConfig& config, const BlockNames& names)
    : config_(config.experts),
      activation_(config.activation),
      norm_(names.load_input_norm(loader, config)) {
  router_ = loader.matrix(names.prefix + Name{"ffn_gate_inp", "gate"}, config_.count, config.hidden,
                          Loader::Role::kRouter);
  const auto module = [&](const char* gguf, const char* hf, const char* numbered) {
    return Name{gguf, config_.numbered_names ? numbered : hf};
  };
  gate_up_ = loader.experts(
      names.prefix,
      {module("ffn_gate_exps", "gate_proj", "w1"), module("ffn_up_exps", "up_proj", "w3")},
      config_.count, config_.width, config.hidden);
  down_ = loader.experts(names.prefix, {module("ffn_down_exps", "down_proj", "w2")}, config_.count,
                         config.hidden, config_.width);
}

void Experts::enqueue(Runner& run, const BlockState& /*state*/, const TensorView& residual,
                      const Block* /*next*/) const {
  const Arena::Scope scope(run.scratch());
  const int64_t tokens = residual.shape[0];
  const TensorView logits = run.scratch().tensor(DType::kF32, {tokens, config_.count});
  const TensorView weights = run.scratch().tensor(DType::kF32, {tokens, config_.used});
  const TensorView ids = run.scratch().tensor(DType::kI32, {tokens, config_.used});
  run.matmul({.x = residual,
              .weights = {&router_, 1},
              .y = logits,
              .norm_weight = norm_.weight,
              .norm_eps = norm_.eps});
  run.route({.logits = logits, .weights = weights, .ids = ids, .renormalize = config_.renormalize});
  run.expert_feed_forward({.x = residual,
                           .gate_up = gate_up_,
                           .down = down_,
                           .weights = weights,
                           .ids = ids,
                           .y = residual,
                           .norm_weight = norm_.weight,
                           .norm_eps = norm_.eps,
                           .gate = activation_,
                           .accumulate = true});
}

}  // namespace qmill::models
