#pragma once

#include <vector>

#include "models/blocks/block.h"

namespace qmill::models {

/// residual += out(gated_delta_rule(silu(conv(q, k, v)), z, b, a)), where those six are projections
/// of norm(residual). That is four ops.
///
/// Value heads stay in the order of the checkpoint, because they are columns of the last
/// projection, where one block of a quantized row can span two of them.
class DeltaNet final : public Block {
 public:
  DeltaNet(Loader& loader, const DecoderConfig& config, const BlockNames& names);

  /// The heads' matrices, and then the convolution's last inputs.
  StateSpec state(KvType kv_type) const override;
  void enqueue(Runner& run, const BlockState& state, const TensorView& residual) const override;
  void commit(Runner& run, const BlockState& state, const TensorView& kept) const override;

 private:
  void load_conv(Loader& loader, const Name& at);
  void load_decay(Loader& loader, const Name& at);
  TensorView activations(Runner& run, int64_t tokens, int64_t width) const;
  /// The convolution and the delta rule. Returns their output, in scratch memory. Its norm and
  /// gate come only with `gated`.
  TensorView mix(Runner& run, const BlockState& state, const TensorView& projected,
                 bool gated) const;
  int64_t projected_width() const {
    return config_.channels() + config_.value_width() + 2 * config_.value_heads;
  }
  int64_t matrix_floats() const { return config_.value_width() * config_.key_dim; }
  int64_t conv_floats() const { return (taps_ - 1) * config_.channels(); }

  DeltaConfig config_;
  int64_t taps_;  ///< Of the convolution.
  float norm_eps_;
  /// Their outputs lie side by side. There are two if one product cannot take all the modules.
  std::vector<Projection> inputs_;
  Projection output_;
  TensorView conv_weight_, a_log_, dt_bias_, norm_weight_;
};

}  // namespace qmill::models
