#pragma once

#include "models/blocks/experts.h"
#include "models/blocks/feed_forward.h"

namespace qmill::models {

/// residual += norm(norm(a feed-forward) + norm(a mixture of experts)). Both branches read the
/// residual through input norms of their own, and the three norms after them are one op.
class DenseAndExperts final : public Block {
 public:
  /// `names` are those that the feed-forward would have alone. `at` is the prefix of the layer.
  DenseAndExperts(Loader& loader, const DecoderConfig& config, const LayerConfig& layer,
                  const Name& at, const BlockNames& names);

  void enqueue(Runner& run, const BlockState& state, const TensorView& residual) const override;

 private:
  FeedForward dense_;
  Experts experts_;
  Norm dense_norm_;
  Norm experts_norm_;
  Norm output_norm_;
};

}  // namespace qmill::models
