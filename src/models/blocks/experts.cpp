#include "models/blocks/experts.h"

#include <cmath>
#include <vector>

#include "args/experts.h"
#include "models/load/transposed_experts.h"

namespace qmill::models {
namespace {

Projection load_router(Loader& loader, const DecoderConfig& config, const Name& at,
                       const Norm& norm) {
  constexpr Loader::Role kRole = Loader::Role::kSteering;
  const char* hf = config.experts.layout == ExpertLayout::kTransposed ? "router" : "gate";
  Projection::Spec spec{.parts = {{at + Name{"ffn_gate_inp", hf}, config.experts.count, {}, kRole}},
                        .cols = config.hidden,
                        .bias = config.experts.biases,
                        .norm = norm};
  if (config.experts.scaled_router) {
    spec.parts[0].module = at + Name{"ffn_gate_inp", "router.proj"};
    spec.norm = {loader,
                 loader.floats(at + Name{"ffn_gate_inp.scale", "router.scale"}, {config.hidden}),
                 1 / std::sqrt(static_cast<float>(config.hidden)), norm.eps};
  }
  if (config.experts.shared_width > 0) {
    const Name gate = at + Name{"ffn_gate_inp_shexp", "shared_expert_gate"};
    loader.make_row(gate + ".weight");
    spec.parts.push_back({gate, 1, {}, kRole});
  }
  spec.adapted_parts = spec.parts;
  spec.adapted_parts[0].module = {};
  return {loader, spec};
}

struct Sources {
  Loader::ExpertSources gate_up, down;
};

Sources find_experts(Loader& loader, const ExpertConfig& config, const Name& at, int64_t hidden) {
  const int64_t count = config.count, width = config.width;
  if (config.layout == ExpertLayout::kTransposed) {
    return {transposed_experts(loader, at + "experts.gate_up_proj", count, 2 * width, hidden),
            transposed_experts(loader, at + "experts.down_proj", count, hidden, width)};
  }
  const auto module = [&](const char* gguf, const char* hf, const char* numbered) {
    return Name{gguf, config.layout == ExpertLayout::kNumbered ? numbered : hf};
  };
  const Name gate = module("ffn_gate_exps", "gate_proj", "w1");
  const Name up = module("ffn_up_exps", "up_proj", "w3");
  const Name down = module("ffn_down_exps", "down_proj", "w2");
  return {loader.expert_sources(at, {gate, up}, count, width, hidden),
          loader.expert_sources(at, {down}, count, hidden, width)};
}

/// [count, 2 * width], with gate and up in turn.
std::vector<float> gate_up_bias(Loader& loader, const Name& at, int64_t count, int64_t width) {
  if (!loader.is_gguf()) return loader.floats(at + "experts.gate_up_proj_bias", {count, 2 * width});
  const std::vector<float> gate = loader.floats(at + "ffn_gate_exps.bias", {count, width});
  const std::vector<float> up = loader.floats(at + "ffn_up_exps.bias", {count, width});
  std::vector<float> both;
  for (size_t i = 0; i < gate.size(); ++i) both.insert(both.end(), {gate[i], up[i]});
  return both;
}

}  // namespace

Experts::Experts(Loader& loader, const DecoderConfig& config, const BlockNames& names)
    : config_(config.experts),
      activation_(config.activation),
      precision_(loader.precision()),
      norm_(names.load_input_norm(loader, config)),
      router_(load_router(loader, config, names.prefix, norm_)) {
  const Name& at = names.prefix;
  auto [gate_up, down] = find_experts(loader, config_, at, config.hidden);

  const int64_t width = config_.shared_width;
  const Name shared_gate = at + Name{"ffn_gate_shexp", "shared_expert.gate_proj"};
  const Name shared_up = at + Name{"ffn_up_shexp", "shared_expert.up_proj"};
  const Name shared_down = at + Name{"ffn_down_shexp", "shared_expert.down_proj"};
  if (width == config_.width && config_.count < kMaxExperts &&
      loader.can_append(gate_up, {shared_gate, shared_up}) &&
      loader.can_append(down, {shared_down})) {
    loader.append(gate_up, {shared_gate, shared_up});
    loader.append(down, {shared_down});
  } else if (width > 0) {
    separate_ = {Projection(loader, {.parts = {{shared_gate, width}, {shared_up, width}},
                                     .cols = config.hidden,
                                     .norm = norm_,
                                     .gate = activation_}),
                 Projection(loader, {.parts = {{shared_down, config.hidden}}, .cols = width})};
  }
  const Loader::Placing placing(loader, loader.placement().of_experts(at));
  gate_up_ = loader.experts(gate_up);
  down_ = loader.experts(down);
  // GGUF keeps these as scales of the down matrices, and a converter may fold them into those.
  if (const Name scales = at + Name{"ffn_down_exps.scale", "router.per_expert_scale"};
      config_.scaled_router && (!loader.is_gguf() || loader.find(scales))) {
    scales_ = loader.constant(loader.floats(scales, {config_.count}));
  }
  if (!config_.biases) return;
  const auto by_expert = [&](const std::vector<float>& values) {
    return loader.constant(values.data(), DType::kF32,
                           {config_.count, std::ssize(values) / config_.count});
  };
  gate_up_bias_ = by_expert(gate_up_bias(loader, at, config_.count, config_.width));
  down_bias_ = by_expert(loader.floats(at + Name{"ffn_down_exps.bias", "experts.down_proj_bias"},
                                       {config_.count, config.hidden}));
}

void Experts::enqueue(Runner& run, const BlockState& /*state*/, const TensorView& residual) const {
  compute(run, residual, residual, /*accumulate=*/true);
}

void Experts::compute(Runner& run, const TensorView& residual, const TensorView& y,
                      bool accumulate) const {
  const Arena::Scope scope(run.scratch());
  const auto rows = [&](DType dtype, int64_t width) {
    return run.scratch().tensor(dtype, {residual.shape[0], width});
  };
  const bool appended = gate_up_.count > config_.count;
  const TensorView logits = rows(DType::kF32, router_.rows());
  const RouteArgs choice{.logits = logits.slice(1, 0, gate_up_.count),
                         .weights = rows(DType::kF32, config_.used + appended),
                         .ids = rows(DType::kI32, config_.used + appended),
                         .renormalize = config_.renormalize,
                         .scales = scales_,
                         .shared = appended};
  router_(run, residual, logits);
  TensorView shared;
  if (separate_) {  // It reads the residual before the others add to that.
    shared = rows(run.gated_type(), config_.shared_width);
    separate_->gate_up(run, residual, shared);
    run.sigmoid_gate({shared, logits.slice(1, config_.count, 1)});
  }
  run.expert_feed_forward(choice, {.x = residual,
                                   .gate_up = gate_up_,
                                   .down = down_,
                                   .weights = choice.weights,
                                   .ids = choice.ids,
                                   .y = y,
                                   .norm_weight = norm_.weight,
                                   .norm_eps = norm_.eps,
                                   .gate = activation_,
                                   .accumulate = accumulate,
                                   .gate_up_bias = gate_up_bias_,
                                   .down_bias = down_bias_,
                                   .swiglu = config_.swiglu,
                                   .precision = precision_,
                                   .bf16_intermediates = run.gated_type() == DType::kBF16});
  if (separate_) separate_->down.add_to(run, shared, y);
}

}  // namespace qmill::models
