// Per-layer embeddings: each token brings a short vector for every layer, which gates a small
// feed-forward there.
#pragma once

#include "models/blocks/block.h"

namespace qmill::models {

/// inputs = (sqrt(width) * table[id] + norm(projection(embedding) / sqrt(hidden))) / sqrt(2), with
/// the norm over each layer's part. It takes three ops.
class LayerEmbedding {
 public:
  LayerEmbedding(Loader& loader, const DecoderConfig& config);

  /// f32 [tokens, layers * width], in memory of the caller's scope.
  TensorView operator()(Runner& run, const TensorView& ids, const TensorView& embedded) const;

 private:
  int64_t width_;
  Projection projection_;
  Weight table_;
  Norm norm_;
};

/// residual += norm(down(act(gate(residual)) * the layer's input)), in four ops.
class LayerInput final : public Block {
 public:
  /// It has no input norm.
  LayerInput(Loader& loader, const DecoderConfig& config, size_t layer, const BlockNames& names);

  void enqueue(Runner& run, const BlockState& state, const TensorView& residual) const override;

 private:
  int64_t first_input_;
  Activation activation_;
  Projection gate_;
  Projection down_;
  Norm output_norm_;
};

}  // namespace qmill::models
