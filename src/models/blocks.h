// The blocks that architectures are made of. Each loads its weights, and enqueues its ops on the
// residual stream, f32 [tokens, hidden].
#pragma once

#include <optional>

#include "models/blocks/projection.h"
#include "models/network.h"

namespace qmill::models {

/// Where a checkpoint keeps a block's tensors.
struct BlockNames {
  Name prefix;  ///< Of its projections.
  Name input_norm;
  std::optional<Name> output_norm{};
};

Rope load_rope(Loader& loader, RopeConfig config, RopePairing pairing);

/// residual += attention(norm(residual)), in three ops.
class Attention {
 public:
  Attention(Loader& loader, const DecoderConfig& config, const BlockNames& names, int window,
            const Rope& rope);

  /// `next`, if given, is the projection that follows this block.
  void operator()(Runner& run, const SequenceBatch& batch, const KvCache& cache,
                  const TensorView& residual, const Projection* next = nullptr) const;

  /// What turns the keys that go into a cache of `type`.
  Rope rope(KvType type) const;

 private:
  const AttentionConfig& config_;
  int window_;
  Rope rope_;
  Projection query_key_value_;
  Norm query_norm_;
  Norm key_norm_;
  Projection output_;
  Norm output_norm_;
};

/// residual += down(act(gate(h)) * up(h)) with h = norm(residual), in two ops.
class FeedForward {
 public:
  FeedForward(Loader& loader, const DecoderConfig& config, const BlockNames& names);

  void operator()(Runner& run, const TensorView& residual) const;
  const Projection& first() const { return gate_up_; }

 private:
  int64_t width_;
  Projection gate_up_;
  Projection down_;
  Norm output_norm_;
};

/// The same, summed over the experts that a router chooses for each token.
class ExpertFeedForward {
 public:
  ExpertFeedForward(Loader& loader, const DecoderConfig& config, const BlockNames& names);

  void operator()(Runner& run, const TensorView& residual) const;

 private:
  const DecoderConfig& config_;
  Norm norm_;
  Weight router_;
  ExpertWeights gate_up_;
  ExpertWeights down_;
};

/// The two ends of a model: the embedding, and the final norm with the output head.
class Vocabulary {
 public:
  Vocabulary(Loader& loader, const DecoderConfig& config, const Name& norm);

  void embed(Runner& run, const TensorView& ids, const TensorView& residual) const;
  void project(Runner& run, const TensorView& rows, const TensorView& logits) const;

 private:
  const DecoderConfig& config_;
  Norm norm_;
  Weight embedding_;
  Weight head_;  ///< If tied, the embedding's memory.
};

}  // namespace qmill::models
