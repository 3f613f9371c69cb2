#pragma once

#include "models/blocks/block.h"

namespace qmill::models {

/// residual += out(rg_lru(conv(x)) * gelu(y)), where x and y are projections of norm(residual).
class RgLru final : public Block {
 public:
  RgLru(Loader& loader, const DecoderConfig& config, const BlockNames& names);

  /// The convolution's last inputs, and then h.
  StateSpec state(KvType /*kv_type*/) const override {
    return RecurrentState{.floats = taps_ * width_, .trace_width = 2 * width_};
  }
  void enqueue(Runner& run, const BlockState& state, const TensorView& residual) const override;
  void commit(Runner& run, const BlockState& state, const TensorView& kept) const override;

 private:
  void load_gates(Loader& loader, const Name& at);
  /// All between the projections. Returns its output, in scratch memory. With `kept`, only so many
  /// tokens of each sequence enter h.
  TensorView mix(Runner& run, const BlockState& state, const TensorView& xy,
                 const TensorView& kept = {}) const;

  int64_t width_;
  int64_t taps_;    ///< Of the convolution.
  int64_t blocks_;  ///< Of the gates' block-diagonal matrices.
  Projection input_;
  Projection output_;
  TensorView conv_weight_, conv_bias_, decay_, gate_bias_, block_numbers_;
  ExpertWeights gate_weights_;
};

}  // namespace qmill::models
