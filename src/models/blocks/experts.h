#pragma once

#include <optional>

#include "models/blocks/block.h"

namespace qmill::models {

/// A gated feed-forward, summed over the experts that a router chooses for each token.
///
/// A shared expert that is stored as the others are becomes the last of them, and costs no op of
/// its own. Any other takes three.
class Experts final : public Block {
 public:
  Experts(Loader& loader, const DecoderConfig& config, const BlockNames& names);

  void enqueue(Runner& run, const BlockState& state, const TensorView& residual) const override;

  /// y = the mixture for `residual`, or with `accumulate` y += that. y may be `residual`.
  void compute(Runner& run, const TensorView& residual, const TensorView& y, bool accumulate) const;

 private:
  struct SeparateExpert {
    Projection gate_up;
    Projection down;
  };

  ExpertConfig config_;
  Activation activation_;
  Precision precision_;
  Norm norm_;
  Projection router_;  ///< With a shared expert, its gate is the last row.
  ExpertWeights gate_up_;
  ExpertWeights down_;
  TensorView scales_{};
  TensorView gate_up_bias_{};
  TensorView down_bias_{};
  std::optional<SeparateExpert> separate_;
};

}  // namespace qmill::models
