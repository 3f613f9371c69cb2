#include "models/blocks/layer_inputs.h"

#include <cmath>

#include "base/require.h"

namespace qmill::models {
namespace {

Projection load_projection(Loader& loader, const DecoderConfig& config) {
  const int64_t rows = std::ssize(config.layers) * config.layer_input;
  require<FileError>(rows <= Settings::kMaxSize, loader.checkpoint().name, ": its ",
                     config.layers.size(), " layers' embeddings of ", config.layer_input,
                     " channels are too wide");
  const Name module{"per_layer_model_proj", "model.per_layer_model_projection"};
  return {loader, {.parts = {{module, rows}}, .cols = config.hidden}};
}

}  // namespace

LayerEmbedding::LayerEmbedding(Loader& loader, const DecoderConfig& config)
    : width_(config.layer_input), projection_(load_projection(loader, config)) {
  const Name table{"per_layer_token_embd", "model.embed_tokens_per_layer"};
  const Loader::Placing placing(loader, loader.placement().of_embedding());
  table_ = loader.matrix(table, loader.rows_of(table + ".weight", Settings::kMaxSize),
                         projection_.rows());
  // The norm's weights, its epsilon and the scale after it stand for the formula's three factors.
  const Name weights{"per_layer_proj_norm.weight", "model.per_layer_projection_norm.weight"};
  const auto width = static_cast<float>(width_);
  norm_ = {loader, loader.floats(weights, {width_}), 1 / std::sqrt(width),
           config.norm_eps * static_cast<float>(config.hidden)};
  norm_.residual_scale = std::sqrt(width / 2);
}

TensorView LayerEmbedding::operator()(Runner& run, const TensorView& ids,
                                      const TensorView& embedded) const {
  const auto rows = [&] {
    return run.scratch().tensor(DType::kF32, {ids.shape[0], projection_.rows()});
  };
  const auto by_layer = [&](const TensorView& all) {
    return TensorView::contiguous(all.data, all.dtype, all.device,
                                  {all.elements() / width_, width_});
  };
  const TensorView inputs = rows();
  const Arena::Scope scope(run.scratch());
  const TensorView projected = rows();
  run.gather_rows(table_, ids, inputs);
  projection_(run, embedded, projected);
  run.rms_norm({by_layer(projected), norm_.weight, by_layer(inputs), norm_.eps, /*accumulate=*/true,
                norm_.residual_scale});
  return inputs;
}

LayerInput::LayerInput(Loader& loader, const DecoderConfig& config, size_t layer,
                       const BlockNames& names)
    : first_input_(static_cast<int64_t>(layer) * config.layer_input),
      activation_(config.activation),
      gate_(
          loader,
          {.parts = {{names.prefix + Name{"inp_gate", "per_layer_input_gate"}, config.layer_input}},
           .cols = config.hidden}),
      down_(loader,
            {.parts = {{names.prefix + Name{"proj", "per_layer_projection"}, config.hidden}},
             .cols = config.layer_input}),
      output_norm_(names.load_output_norm(loader, config)) {}

void LayerInput::enqueue(Runner& run, const BlockState& state, const TensorView& residual) const {
  const Arena::Scope scope(run.scratch());
  const auto rows = [&] {
    return run.scratch().tensor(DType::kF32, {residual.shape[0], gate_.rows()});
  };
  const TensorView gate = rows(), gated = rows();
  gate_(run, residual, gate);
  run.apply_gate(
      {gate, state.layer_inputs.slice(1, first_input_, gate_.rows()), gated, activation_});
  down_.add_to(run, gated, residual, output_norm_);
}

}  // namespace qmill::models
