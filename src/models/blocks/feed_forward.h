#pragma once

#include "models/blocks/block.h"

namespace qmill::models {

/// residual += down(act(gate(h)) * up(h)) with h = norm(residual), in two ops.
class FeedForward final : public Block {
 public:
  FeedForward(Loader& loader, const DecoderConfig& config, const BlockNames& names,
              const LayerConfig& layer = {});

  void enqueue(Runner& run, const BlockState& state, const TensorView& residual) const override;

  /// y = what `enqueue` would add, before any output norm.
  void write(Runner& run, const TensorView& residual, const TensorView& y) const;

 private:
  /// The input of the second product, in memory of the caller's scope.
  TensorView gated(Runner& run, const TensorView& residual) const;

  int64_t width_;
  Projection gate_up_;
  Projection down_;
  Norm output_norm_;
};

}  // namespace qmill::models
