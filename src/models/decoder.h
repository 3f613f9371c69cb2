#pragma once

#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "models/blocks/block.h"
#include "models/blocks/layer_inputs.h"
#include "models/later_stages.h"

namespace qmill::models {

/// A language model's weights: an embedding, blocks that each add to the residual stream, and an
/// output head. It holds no state, and does nothing but call ops.
class Decoder {
 public:
  /// Loads the embedding and the head. A family then adds the blocks.
  Decoder(Loader& loader, DecoderConfig config,
          const Name& final_norm = {"output_norm", "model.norm"});
  /// Shares the memory of another decoder's embedding and head.
  Decoder(const Decoder& trunk, DecoderConfig config, const Norm& final_norm);

  /// Starts the blocks of the next layer, on that layer's stage. Returns the prefix of its names.
  Name begin_layer(Loader& loader, size_t layer);

  template <class B>
  void add(B block) {
    block_stages_.push_back(stage_);
    blocks_.push_back(std::make_unique<B>(std::move(block)));
  }

  const DecoderConfig& config() const { return config_; }
  const Norm& final_norm() const { return final_norm_; }
  size_t blocks() const { return blocks_.size(); }
  /// The stage of each block. All else lies on stage 0.
  const std::vector<size_t>& block_stages() const { return block_stages_; }

  /// What each block keeps of a sequence.
  std::vector<StateSpec> states(KvType kv_type) const;

  /// Writes `residual`, f32 [tokens, hidden], from `ids`, i32 [tokens].
  void embed(Runner& run, const TensorView& ids, const TensorView& residual) const;
  /// Takes the `residual` that `embed` has made of `ids`. `states` has an entry for each block. A
  /// decoder on several stages needs `later`.
  void run_blocks(Runner& run, std::span<const BlockState> states, const TensorView& ids,
                  const TensorView& residual, LaterStages* later = nullptr) const;
  /// Calls each block's `commit`.
  void commit(Runner& run, std::span<const BlockState> states, const TensorView& kept,
              LaterStages* later = nullptr) const;
  /// Turns some rows of the residual into `logits`, f32 [rows, vocab].
  void project(Runner& run, const TensorView& rows, const TensorView& logits) const;

 private:
  void visit_blocks(Runner& run, LaterStages* later, std::span<const BlockState> states,
                    const TensorView& carried, const LaterStages::Visit& visit) const;

  DecoderConfig config_;
  Norm final_norm_;
  Weight embedding_;
  Weight head_;             ///< If tied, the embedding's memory.
  TensorView head_bias_{};  ///< It suppresses tokens.
  std::optional<LayerEmbedding> layer_embedding_;
  std::vector<std::unique_ptr<Block>> blocks_;
  std::vector<size_t> block_stages_;
  size_t stage_ = 0;  ///< Of the next block.
};

}  // namespace qmill::models
