#include "models/blocks/projection.h"

#include <algorithm>
#include <cmath>

namespace qmill::models {
namespace {

int64_t stored(const Order& order, int64_t wanted) { return order ? order(wanted) : wanted; }

float largest_magnitude(const std::vector<float>& values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

}  // namespace

Norm::Norm(Loader& loader, const DecoderConfig& config, const Name& module, int64_t width)
    : eps(config.norm_eps) {
  std::vector<float> values = loader.floats(module + ".weight", {width});
  for (float& value : values) value += config.norm_offset;
  weight = loader.constant(values);
  largest = largest_magnitude(values);
}

Norm::Norm(Loader& loader, std::vector<float> weights, float factor, float epsilon) : eps(epsilon) {
  for (float& value : weights) value *= factor;
  weight = loader.constant(weights);
  largest = largest_magnitude(weights);
}

Projection::Projection(Loader& loader, const Spec& spec)
    : norm_(spec.norm),
      gate_(spec.gate),
      precision_(spec.parts[0].role == Loader::Role::kOther
                     ? std::min(loader.precision(), spec.coarsest)
                     : Precision::k16Bit),
      largest_biases_(spec.parts.size()) {
  const std::span parts = spec.parts;
  const bool steers = parts[0].role == Loader::Role::kSteering;
  const Loader::Placing placing(
      loader, steers ? Site::kDevice : loader.placement().of_projection(parts[0].module));
  if (gate_ != Activation::kNone) {
    weights_ = loader.gated(parts[0].module, parts[1].module, parts[0].rows, spec.cols);
  } else {
    const bool stacks = parts.size() > MatmulArgs::kMaxWeights;
    for (const Part& part : parts.first(parts.size() - (stacks ? 2 : 0))) {
      weights_.push_back(loader.matrix(part.module, part.rows, spec.cols, part.role, part.order));
    }
    if (const Part& last = parts.back(); stacks) {
      weights_.push_back(
          loader.stacked(parts.rbegin()[1].module, last.module, last.rows, spec.cols, last.role));
    }
  }
  for (const Weight& weight : weights_) rows_ += weight.rows;
  if (spec.bias) load_bias(loader, spec);
  load_adapter(loader, spec);
}

int64_t Projection::place_of(std::span<const Part> parts, size_t part, int64_t row) const {
  if (interleaved()) return 2 * row + static_cast<int64_t>(part);
  for (const Part& before : parts.first(part)) row += before.rows;
  return row;
}

void Projection::load_bias(Loader& loader, const Spec& spec) {
  std::vector<float> bias(rows_);
  for (size_t i = 0; i < spec.parts.size(); ++i) {
    const Part& part = spec.parts[i];
    const std::vector<float> own = loader.floats(part.module + ".bias", {part.rows});
    for (int64_t row = 0; row < part.rows; ++row) {
      bias[place_of(spec.parts, i, row)] = own[stored(part.order, row)];
    }
    largest_biases_[i] = largest_magnitude(own);
  }
  bias_ = loader.constant(bias);
}

void Projection::load_adapter(Loader& loader, const Spec& spec) {
  const bool as_stored = loader.has_gguf_adapter();
  const std::span parts = as_stored || spec.adapted_parts.empty() ? spec.parts : spec.adapted_parts;
  std::vector<LowRank> terms;
  std::vector<float> a;
  for (const Part& part : parts) {
    const LowRank& term = terms.emplace_back(loader.low_rank(part.module, part.rows, spec.cols));
    for (int64_t row = 0; row < term.rank; ++row) {
      for (int64_t col = 0; col < spec.cols; ++col) {
        a.push_back(term.a[row * spec.cols + (as_stored ? col : stored(spec.adapted_cols, col))]);
      }
    }
  }
  if (a.empty()) return;
  const int64_t rank = std::ssize(a) / spec.cols;
  std::vector<float> b(rows_ * rank);
  int64_t first_column = 0;
  for (size_t i = 0; i < terms.size(); first_column += terms[i++].rank) {
    for (int64_t row = 0; row < parts[i].rows; ++row) {
      std::copy_n(terms[i].b.begin() + stored(parts[i].order, row) * terms[i].rank, terms[i].rank,
                  b.begin() + place_of(parts, i, row) * rank + first_column);
    }
  }
  lora_ = {loader.adapter_matrix(a, rank, spec.cols), loader.adapter_matrix(b, rows_, rank)};
}

void Projection::multiply(Runner& run, const TensorView& x, const TensorView& y,
                          bool accumulate) const {
  run.matmul({.x = x,
              .weights = weights_,
              .y = y,
              .norm_weight = norm_.weight,
              .norm_eps = norm_.eps,
              .bias = bias_,
              .lora = lora_ ? &*lora_ : nullptr,
              .gate = interleaved() ? gate_ : Activation::kNone,
              .accumulate = accumulate,
              .precision = precision_});
}

void Projection::operator()(Runner& run, const TensorView& x, const TensorView& y) const {
  if (gate_ == Activation::kNone || interleaved()) return multiply(run, x, y, false);
  const Arena::Scope scope(run.scratch());
  const int64_t width = y.shape[1];
  const TensorView both = run.scratch().tensor(DType::kF32, {y.shape[0], 2 * width});
  multiply(run, x, both, false);
  run.apply_gate({both.slice(1, 0, width), both.slice(1, width, width), y, gate_});
}

void Projection::add_to(Runner& run, const TensorView& x, const TensorView& residual,
                        const Norm& norm) const {
  if (!norm.weight.present()) return multiply(run, x, residual, true);
  const Arena::Scope scope(run.scratch());
  const TensorView output = run.scratch().tensor(DType::kF32, {x.shape[0], residual.shape[1]});
  multiply(run, x, output, false);
  run.rms_norm({output, norm.weight, residual, norm.eps, /*accumulate=*/true, norm.residual_scale});
}

}  // namespace qmill::models
