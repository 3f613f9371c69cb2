#pragma once

#include "models/blocks/block.h"

namespace qmill::models {

/// The tables of frequencies that a model's layers share.
class Ropes {
 public:
  Ropes(Loader& loader, const AttentionConfig& config);

  const Rope& of(const LayerConfig& layer, size_t stage) const {
    return (layer.window > 0 ? window_ : full_)[stage];
  }

 private:
  std::vector<Rope> full_;    ///< One copy for each stage.
  std::vector<Rope> window_;  ///< One copy for each stage.
};

/// residual += attention(norm(residual)), in three ops. An output gate adds one, and so
/// does a scale of the queries that depends on their positions.
class Attention final : public Block {
 public:
  /// A layer that projects only queries reads the cache of the block `lender_distance` before it.
  Attention(Loader& loader, const DecoderConfig& config, const LayerConfig& layer,
            const Ropes& ropes, const BlockNames& names, size_t lender_distance = 0);

  StateSpec state(KvType kv_type) const override;
  void enqueue(Runner& run, const BlockState& state, const TensorView& residual) const override;

 private:
  /// What turns the keys that go into a cache of `type`.
  Rope rope(KvType type) const;

  AttentionConfig config_;
  int window_;
  RowHeads projections_;
  size_t lender_distance_;
  Rope rope_;
  Projection query_key_value_;
  Norm query_norm_;
  Norm key_norm_;
  TensorView value_norm_{};
  TensorView sink_logits_{};
  Projection output_;
  Norm output_norm_;
};

}  // namespace qmill::models
