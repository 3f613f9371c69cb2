// The blocks that architectures are made of. Each loads its weights, and enqueues its ops on the
// residual stream, f32 [tokens, hidden].
#pragma once

#include <array>
#include <vector>

#include "models/network.h"

namespace qmill::models {

Rope load_rope(Loader& loader, RopeConfig config, RopePairing pairing);

/// residual += attention(norm(residual)), in three ops.
class Attention {
 public:
  Attention(Loader& loader, const DecoderConfig& config, int layer, const Rope& rope);

  void operator()(Runner& run, const Pass& pass, const TensorView& residual) const;

 private:
  const DecoderConfig& config_;
  int layer_;
  Rope rope_;
  TensorView norm_;
  std::array<Weight, 3> query_key_value_;
  Weight output_;
};

/// residual += down(silu(gate(h)) * up(h)) with h = norm(residual), in two ops.
class FeedForward {
 public:
  FeedForward(Loader& loader, const DecoderConfig& config, int layer);

  void operator()(Runner& run, const TensorView& residual) const;

 private:
  const DecoderConfig& config_;
  TensorView norm_;
  std::vector<Weight> gate_up_;  ///< Two weights, and a third op, only if their formats differ.
  Weight down_;
};

/// The two ends of a model: the embedding, and the final norm with the output head.
class Vocabulary {
 public:
  Vocabulary(Loader& loader, const DecoderConfig& config);

  void embed(Runner& run, const TensorView& ids, const TensorView& residual) const;
  void project(Runner& run, const TensorView& rows, const TensorView& logits) const;

 private:
  const DecoderConfig& config_;
  TensorView norm_;
  Weight embedding_;
  Weight head_;  ///< If tied, the embedding's memory.
};

}  // namespace qmill::models
