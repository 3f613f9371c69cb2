#pragma once

#include <span>
#include <vector>

#include "io/checkpoint.h"
#include "models/blocks/attention.h"
#include "models/decoder.h"

namespace qmill::models {

bool has_mtp_layer(const io::Checkpoint& checkpoint);

/// The multi-token prediction layer of Qwen3.5 and Qwen3-Next. With h the trunk's hidden states
/// behind its final norm, and h[-1] = 0, it predicts the token after position t from
///
///     x[t] = join(norm(embed(token[t])), norm(h[t - 1]))
///
/// through one attention layer and the trunk's head. So, unlike the trunk, it needs no pass over
/// token t. Its own output stands in for h when it drafts further.
///
/// What it caches at t depends on the tokens up to t alone, so its pages are shared like any other.
/// It keeps the last h as recurrent state.
class MtpLayer {
 public:
  /// Takes the layer's tensors from `loader`, and skips all others. It shares the memory of the
  /// trunk's embedding and head.
  MtpLayer(Loader& loader, const Decoder& trunk);

  /// That of a model with this one layer.
  const DecoderConfig& config() const { return rest_.config(); }
  std::vector<StateSpec> states(KvType kv_type) const;

  /// Adds tokens to its state, from their `ids` and the trunk's last `residual`.
  void follow(Runner& run, std::span<const BlockState> states, const TensorView& ids,
              const TensorView& residual) const;
  /// Writes each sequence's last h to `hidden`, f32 [sequences, hidden].
  void recall(Runner& run, std::span<const BlockState> states, const TensorView& hidden) const;
  /// Writes the `logits` after one more token of each sequence. `hidden` holds the h before that
  /// token, and is replaced by the layer's own.
  void predict(Runner& run, std::span<const BlockState> states, const TensorView& ids,
               const TensorView& hidden, const TensorView& logits) const;

 private:
  struct Layout;

  MtpLayer(Loader& loader, const Decoder& trunk, const Layout& layout);
  /// Returns the residual after attention, in scratch memory.
  TensorView attend(Runner& run, const BlockState& state, const TensorView& ids,
                    const TensorView& hidden) const;

  Norm trunk_norm_, embedding_norm_, hidden_norm_;
  Projection join_;
  Attention attention_;
  Decoder rest_;      ///< The feed-forward block, the final norm, and what it shares.
  TensorView delay_;  ///< The weights of a convolution that gives each token the h before it.
};

}  // namespace qmill::models
