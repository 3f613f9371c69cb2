#include <utility>
#include <variant>
#include <vector>

#include "models/architectures.h"
#include "models/blocks.h"

namespace qmill::models {
namespace {

class Transformer final : public Network {
 public:
  Transformer(Loader& loader, DecoderConfig described)
      : Network(std::move(described)),
        vocabulary_(loader, config(), {"output_norm", "model.norm"}) {
    const AttentionConfig& attention = config().attention;
    const Rope full_rope = load_rope(loader, attention.rope, attention.pairing);
    const Rope window_rope = attention.window_rope
                                 ? load_rope(loader, *attention.window_rope, attention.pairing)
                                 : full_rope;
    for (const LayerConfig& layer : config().layers) {
      add_layer(loader, layer, layer.window > 0 ? window_rope : full_rope);
    }
  }

  void forward(Runner& run, const Pass& pass, const TensorView& residual) const override {
    vocabulary_.embed(run, pass.ids, residual);
    for (size_t i = 0; i < layers_.size(); ++i) {
      const auto* dense = std::get_if<FeedForward>(&layers_[i].feed_forward);
      layers_[i].attention(run, pass.batch, pass.caches[i], residual,
                           dense != nullptr ? &dense->first() : nullptr);
      std::visit([&](const auto& block) { block(run, residual); }, layers_[i].feed_forward);
    }
  }

  void project(Runner& run, const TensorView& rows, const TensorView& logits) const override {
    vocabulary_.project(run, rows, logits);
  }

  Rope rope(size_t cache, KvType type) const override {
    return layers_[cache].attention.rope(type);
  }

 private:
  struct Layer {
    Attention attention;
    std::variant<FeedForward, ExpertFeedForward> feed_forward;
  };

  void add_layer(Loader& loader, const LayerConfig& layer, const Rope& rope) {
    const Name at = layer_prefix(layers_.size());
    BlockNames first{at + Name{"", "self_attn."}, at + Name{"attn_norm", "input_layernorm"}};
    BlockNames second{at + Name{"", config().experts.numbered_names ? "block_sparse_moe." : "mlp."},
                      at + Name{"ffn_norm", "post_attention_layernorm"}};
    if (config().output_norms) {
      first.output_norm = at + Name{"post_attention_norm", "post_attention_layernorm"};
      second.input_norm = at + Name{"ffn_norm", "pre_feedforward_layernorm"};
      second.output_norm = at + Name{"post_ffw_norm", "post_feedforward_layernorm"};
    }
    Attention attention(loader, config(), first, layer.window, rope);
    if (layer.experts) {
      layers_.push_back({std::move(attention), ExpertFeedForward(loader, config(), second)});
    } else {
      layers_.push_back({std::move(attention), FeedForward(loader, config(), second)});
    }
  }

  Vocabulary vocabulary_;
  std::vector<Layer> layers_;
};

}  // namespace

std::unique_ptr<Network> load_transformer(Loader& loader, DecoderConfig config) {
  return std::make_unique<Transformer>(loader, std::move(config));
}

}  // namespace qmill::models
