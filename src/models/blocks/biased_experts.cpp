#include "models/blocks/biased_experts.h"

#include <vector>

#include "models/blocks/views.h"
#include "models/load/transposed_experts.h"

namespace qmill::models {
namespace {

/// [count, 2 * width], with gate and up in turn.
std::vector<float> gate_up_bias(Loader& loader, const Name& at, int64_t count, int64_t width) {
  if (!loader.is_gguf()) return loader.floats(at + "experts.gate_up_proj_bias", {count, 2 * width});
  const std::vector<float> gate = loader.floats(at + "ffn_gate_exps.bias", {count, width});
  const std::vector<float> up = loader.floats(at + "ffn_up_exps.bias", {count, width});
  std::vector<float> both;
  for (size_t i = 0; i < gate.size(); ++i) both.insert(both.end(), {gate[i], up[i]});
  return both;
}

/// The elements of a contiguous `view` in another shape.
TensorView reshaped(const TensorView& view, std::initializer_list<int64_t> shape) {
  return TensorView::contiguous(view.data, view.dtype, view.device, shape);
}

}  // namespace

BiasedExperts::BiasedExperts(Loader& loader, const DecoderConfig& config, const BlockNames& names)
    : config_(config.experts),
      norm_(names.load_input_norm(loader, config)),
      router_(loader, {.parts = {{names.prefix + Name{"ffn_gate_inp", "router"},
                                  config_.count,
                                  {},
                                  Loader::Role::kSteering}},
                       .cols = config.hidden,
                       .bias = true,
                       .norm = norm_,
                       .adapted_parts = {{{}, config_.count}}}) {
  const Name& at = names.prefix;
  const int64_t count = config_.count, width = config_.width, hidden = config.hidden;
  if (loader.is_gguf()) {
    gate_up_ = loader.experts(loader.expert_sources(
        at, {{"ffn_gate_exps", ""}, {"ffn_up_exps", ""}}, count, width, hidden));
    down_ =
        loader.experts(loader.expert_sources(at, {{"ffn_down_exps", ""}}, count, hidden, width));
  } else {
    gate_up_ = loader.experts(
        transposed_experts(loader, at + "experts.gate_up_proj", count, 2 * width, hidden));
    down_ =
        loader.experts(transposed_experts(loader, at + "experts.down_proj", count, hidden, width));
  }
  gate_up_bias_ = loader.constant(gate_up_bias(loader, at, count, width).data(), DType::kF32,
                                  {count, 2 * width});
  const std::vector<float> bias =
      loader.floats(at + Name{"ffn_down_exps.bias", "experts.down_proj_bias"}, {count, hidden});
  down_bias_ = loader.constant(bias.data(), DType::kF32, {count, hidden});
}

void BiasedExperts::enqueue(Runner& run, const BlockState& /*state*/, const TensorView& residual,
                            const Block* /*next*/) const {
  const Arena::Scope scope(run.scratch());
  const int64_t tokens = residual.shape[0], hidden = residual.shape[1], used = config_.used;
  const auto by_slot = [&](int64_t width) {
    return run.scratch().tensor(DType::kF32, {tokens * used, width});
  };
  const auto by_token = [&](const TensorView& view) {
    return reshaped(view, {tokens, used, view.shape[1]});
  };
  const TensorView logits = run.scratch().tensor(DType::kF32, {tokens, config_.count});
  const TensorView weights = run.scratch().tensor(DType::kF32, {tokens, used});
  const TensorView ids = run.scratch().tensor(DType::kI32, {tokens, used});
  const TensorView gated = by_slot(config_.width);
  router_(run, residual, logits);
  run.route({.logits = logits, .weights = weights, .ids = ids, .renormalize = config_.renormalize});
  {
    const Arena::Scope first_product(run.scratch());
    const TensorView gate_up = by_slot(gate_up_.first.rows);
    run.expert_matmul({unflatten(residual, {1, hidden}), gate_up_, ids, by_token(gate_up),
                       norm_.weight, norm_.eps});
    run.clamped_swiglu({gate_up, gate_up_bias_, reshaped(ids, {tokens * used}), gated,
                        config_.swiglu_alpha, config_.swiglu_limit});
  }
  const TensorView outputs = by_slot(hidden);
  run.expert_matmul({by_token(gated), down_, ids, by_token(outputs)});
  run.add_biased_experts({outputs, down_bias_, weights, ids, residual});
}

}  // namespace qmill::models
