#include "models/blocks/projection.h"

#include <algorithm>
#include <cmath>

namespace qmill::models {
namespace {

int64_t rows_of(const Projection::Spec& spec) {
  int64_t rows = 0;
  for (const Projection::Part& part : spec.parts) rows += part.rows;
  return rows;
}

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

Projection::Projection(Loader& loader, const Spec& spec)
    : norm_(spec.norm), gate_(spec.gate), largest_biases_(spec.parts.size()) {
  const std::vector<Part>& parts = spec.parts;
  if (gate_ != Activation::kNone) {
    weights_ = loader.gated(parts[0].module, parts[1].module, parts[0].rows, spec.cols);
  } else {
    for (const Part& part : parts) {
      weights_.push_back(loader.matrix(part.module, part.rows, spec.cols));
    }
  }
  if (spec.bias) load_bias(loader, spec);
  load_adapter(loader, spec);
}

int64_t Projection::place_of(const Spec& spec, size_t part, int64_t row) const {
  if (interleaved()) return 2 * row + static_cast<int64_t>(part);
  for (const Part& before : std::span(spec.parts).first(part)) row += before.rows;
  return row;
}

void Projection::load_bias(Loader& loader, const Spec& spec) {
  std::vector<float> bias(rows_of(spec));
  for (size_t i = 0; i < spec.parts.size(); ++i) {
    const Part& part = spec.parts[i];
    const std::vector<float> own = loader.floats(part.module + ".bias", {part.rows});
    for (int64_t row = 0; row < part.rows; ++row) bias[place_of(spec, i, row)] = own[row];
    largest_biases_[i] = largest_magnitude(own);
  }
  bias_ = loader.constant(bias);
}

void Projection::load_adapter(Loader& loader, const Spec& spec) {
  std::vector<LowRank> terms;
  std::vector<float> a;
  for (const Part& part : spec.parts) {
    const LowRank& term = terms.emplace_back(loader.low_rank(part.module, part.rows, spec.cols));
    a.insert(a.end(), term.a.begin(), term.a.end());
  }
  if (a.empty()) return;
  const int64_t rank = std::ssize(a) / spec.cols;
  std::vector<float> b(rows_of(spec) * rank);
  int64_t first_column = 0;
  for (size_t i = 0; i < terms.size(); first_column += terms[i++].rank) {
    const int64_t head = spec.parts[i].reordered_head;
    for (int64_t row = 0; row < spec.parts[i].rows; ++row) {
      const int64_t own = head == 0 ? row : row - row % head + row % 2 * head / 2 + row % head / 2;
      std::copy_n(terms[i].b.begin() + own * terms[i].rank, terms[i].rank,
                  b.begin() + place_of(spec, i, row) * rank + first_column);
    }
  }
  lora_ = {loader.adapter_matrix(a, rank, spec.cols),
           loader.adapter_matrix(b, rows_of(spec), rank)};
}

void Projection::multiply(Runner& run, const TensorView& x, const TensorView& y, bool accumulate,
                          const Projection* next) const {
  run.matmul({.x = x,
              .weights = weights_,
              .y = y,
              .norm_weight = norm_.weight,
              .norm_eps = norm_.eps,
              .bias = bias_,
              .lora = lora_ ? &*lora_ : nullptr,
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
  run.rms_norm({output, norm.weight, residual, norm.eps, /*accumulate=*/true});
}

}  // namespace qmill::models
