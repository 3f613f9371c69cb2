// RecurrentGemma: most layers mix tokens with a gated linear recurrence, and the others with
// attention over a window.
#include <cmath>
#include <vector>

#include "base/float16.h"
#include "models/blocks/attention.h"
#include "models/blocks/feed_forward.h"
#include "models/blocks/rg_lru.h"
#include "models/families/families.h"

namespace qmill::models {

DecoderConfig read_recurrent_gemma(Loader& loader, Settings& settings) {
  DecoderConfig config = read_config(loader, settings,
                                     {.context = 1 << 20,  // Nothing in the model limits it.
                                      .rotated_share = 0.5,
                                      .tied_head = true,
                                      .activation = Activation::kGeluTanh});
  settings.expect(config.feed_forward >= 2, "intermediate_size", 1, "must be at least 2");
  config.feed_forward /= 2;  // The setting counts the rows of gate and up together.
  config.feed_forward_bias = config.attention.output_bias = true;
  config.norm_offset = 1;
  config.embedding_scale = BFloat16::from_float(std::sqrt(config.hidden)).to_float();
  config.logit_cap = settings.number("logits_soft_cap", 30);
  config.conv_width = settings.size("conv1d_width", 4, CausalConvArgs::kMaxWidth);
  settings.nullable({"lru_width"});
  config.recurrent_width = settings.size("lru_width", config.hidden);
  settings.expect(config.recurrent_width % config.attention.heads == 0, "lru_width",
                  config.recurrent_width, "must be a multiple of num_attention_heads");

  const int window = settings.size("attention_window_size", 2048);
  std::vector<std::string> pattern = settings.choices("block_types", {"recurrent", "attention"});
  if (pattern.empty()) pattern = {"recurrent", "recurrent", "attention"};
  for (size_t layer = 0; layer < config.layers.size(); ++layer) {
    config.layers[layer] = {.window = window,
                            .recurrent = pattern[layer % pattern.size()] == "recurrent"};
  }
  return config;
}

Decoder build_recurrent_gemma(Loader& loader, const DecoderConfig& config) {
  Decoder decoder(loader, config, {{}, "model.final_norm"});
  const Ropes ropes(loader, config.attention);
  for (size_t i = 0; i < config.layers.size(); ++i) {
    const Name at = decoder.begin_layer(loader, i);
    const BlockNames temporal{at + "temporal_block.", at + "temporal_pre_norm"};
    if (config.layers[i].recurrent) {
      decoder.add(RgLru(loader, config, temporal));
    } else {
      decoder.add(Attention(loader, config, config.layers[i], ropes, temporal));
    }
    decoder.add(FeedForward(loader, config, {at + "mlp_block.", at + "channel_pre_norm"}));
  }
  return decoder;
}

}  // namespace qmill::models
