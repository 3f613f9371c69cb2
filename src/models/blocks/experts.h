#pragma once

#include "models/blocks/block.h"

namespace qmill::models {

/// A gated feed-forward, summed over the experts that a router chooses for each token.
class Experts final : public Block {
 public:
  Experts(Loader& loader, const DecoderConfig& config, const BlockNames& names);

  void enqueue(Runner& run, const BlockState& state, const TensorView& residual,
               const Block* next) const override;

 private:
  ExpertConfig config_;
  Activation activation_;
  Norm norm_;
  Weight router_;
  ExpertWeights gate_up_;
  ExpertWeights down_;
};

}  // namespace qmill::models
