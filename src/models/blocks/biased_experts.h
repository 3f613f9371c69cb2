#pragma once

#include "models/blocks/block.h"

namespace qmill::models {

/// gpt-oss's mixture of experts. The router and each expert's products have biases, and the
/// activation is clamped. That is six ops, one kernel more than `Experts` while decoding.
class BiasedExperts final : public Block {
 public:
  BiasedExperts(Loader& loader, const DecoderConfig& config, const BlockNames& names);

  void enqueue(Runner& run, const BlockState& state, const TensorView& residual,
               const Block* next) const override;

 private:
  ExpertConfig config_;
  Norm norm_;
  Projection router_;
  ExpertWeights gate_up_;  ///< The rows of gate and up alternate, as do their biases.
  ExpertWeights down_;
  TensorView gate_up_bias_, down_bias_;
};

}  // namespace qmill::models
