#include "models/projection.h"

namespace qmill::models {

Norm::Norm(Loader& loader, const DecoderConfig& config, const Name& module, int64_t width)
    : eps(config.norm_eps) {
  std::vector<float> values = loader.floats(module + ".weight", {width});
  for (float& value : values) value += config.norm_offset;
  weight = loader.constant(values);
}

Projection::Projection(Loader& loader, const Spec& spec) : norm_(spec.norm), gate_(spec.gate) {
  const std::vector<Part>& parts = spec.parts;
  if (gate_ != Activation::kNone) {
    weights_ = loader.gated(parts[0].module, parts[1].module, parts[0].rows, spec.cols);
  } else {
    for (const Part& part : parts) {
      weights_.push_back(loader.matrix(part.module, part.rows, spec.cols));
    }
  }
  if (!spec.bias) return;
  std::vector<float> bias;
  for (const Part& part : parts) {
    const std::vector<float> own = loader.floats(part.module + ".bias", {part.rows});
    bias.insert(bias.end(), own.begin(), own.end());
  }
  if (interleaved()) {
    const std::vector<float> halves = bias;
    for (size_t row = 0; row < bias.size(); ++row)
      bias[row] = halves[row % 2 * parts[0].rows + row / 2];
  }
  bias_ = loader.constant(bias);
}

void Projection::multiply(Runner& run, const TensorView& x, const TensorView& y, bool accumulate,
                          const Projection* next) const {
  run.matmul({.x = x,
              .weights = weights_,
              .y = y,
              .norm_weight = norm_.weight,
              .norm_eps = norm_.eps,
              .bias = bias_,
              .gate = interleaved() ? gate_ : Activation::kNone,
              .accumulate = accumulate,
              .prefetch = next != nullptr ? next->weights_.data() : nullptr});
}

void Projection::operator()(Runner& run, const TensorView& x, const TensorView& y,
                            const Projection* next) const {
  if (gate_ == Activation::kNone || interleaved()) return multiply(run, x, y, false, next);
  const Arena::Scope scope(run.scratch());
  const int64_t width = y.shape[1];
  const TensorView both = run.scratch().tensor(DType::kF32, {y.shape[0], 2 * width});
  multiply(run, x, both, false, next);
  run.apply_gate({both.slice(1, 0, width), both.slice(1, width, width), y, gate_});
}

void Projection::add_to(Runner& run, const TensorView& x, const TensorView& residual,
                        const Norm& norm, const Projection* next) const {
  if (!norm.weight.present()) return multiply(run, x, residual, true, next);
  const Arena::Scope scope(run.scratch());
  const TensorView output = run.scratch().tensor(DType::kF32, {x.shape[0], residual.shape[1]});
  multiply(run, x, output, false, next);
  run.add_norm({output, norm.weight, norm.eps, residual});
}

}  // namespace qmill::models
