// Gemma 2 and 3: a norm on both sides of each block, and a window in most layers.
#include <cmath>

#include "models/blocks/attention.h"
#include "models/blocks/feed_forward.h"
#include "models/families/families.h"

namespace qmill::models {
namespace {

struct Generation {
  HfDefaults defaults;
  int period;           ///< The last layer of each so many has no window.
  int gguf_window = 0;  ///< For a file that states none.
  double attention_cap = 0;
  double logit_cap = 0;
  /// GGUF does not state the scores' scale, which is unusual in the 27B model. As in llama.cpp,
  /// this number of layers tells that model.
  int layers_of_27b;
};

constexpr Generation kGemma2{.defaults = {.vocab = 256000, .context = 8192},
                             .period = 2,
                             .gguf_window = 4096,
                             .attention_cap = 50,
                             .logit_cap = 30,
                             .layers_of_27b = 46};
constexpr Generation kGemma3{
    .defaults = {.vocab = 262208, .context = 131072, .rope_base = 1e6, .several_ropes = true},
    .period = 6,
    .layers_of_27b = 62};

DecoderConfig read_gemma(const Loader& loader, Settings& settings, Generation generation) {
  HfDefaults& defaults = generation.defaults;
  defaults.heads = 8;
  defaults.kv_heads = 4;
  defaults.head_dim = 256;
  defaults.tied_head = true;
  defaults.activation = Activation::kGeluTanh;
  DecoderConfig config = read_config(loader, settings, defaults);
  config.embedding_scale = std::sqrt(static_cast<float>(config.hidden));
  config.logit_cap = settings.number_or_null("final_logit_softcapping", generation.logit_cap);
  AttentionConfig& attention = config.attention;
  attention.soft_cap = settings.number_or_null("attn_logit_softcapping", generation.attention_cap);

  int window = 0;
  int period = generation.period;
  if (loader.is_gguf()) {
    window = settings.count("attention.sliding_window", generation.gguf_window);
    period = settings.size("attention.sliding_window_pattern", period);
    if (std::ssize(config.layers) == generation.layers_of_27b) {
      attention.scale = 1 / std::sqrt(static_cast<float>(config.hidden) / attention.heads);
    }
  } else {
    window = settings.count("sliding_window", 4096);
    period = settings.size("sliding_window_pattern", period);
    attention.scale = 1 / std::sqrt(settings.size("query_pre_attn_scalar", 256));
    config.norm_offset = 1;  // Converting to GGUF adds it.
  }
  set_windows(settings, config, window, [=](int layer) { return (layer + 1) % period != 0; });
  return config;
}

DecoderConfig read_gemma3_text(const Loader& loader, Settings& settings) {
  DecoderConfig config = read_gemma(loader, settings, kGemma3);
  AttentionConfig& attention = config.attention;
  settings.expect(attention.soft_cap == 0, "attn_logit_softcapping", attention.soft_cap);
  attention.head_norms = true;
  attention.window_rope =
      loader.is_gguf()
          ? RopeConfig{attention.rope.width, settings.number("rope.freq_base_swa", 10000)}
          : read_hf_rope(settings.within("rope_parameters.sliding_attention"), config,
                         settings.number("rope_local_base_freq", 10000));
  return config;
}

}  // namespace

DecoderConfig read_gemma2(Loader& loader, Settings& settings) {
  return read_gemma(loader, settings, kGemma2);
}

DecoderConfig read_gemma3(Loader& loader, Settings& settings) {
  Settings text = settings.within("text_config");
  if (!text.unread()) return read_gemma3_text(loader, settings);
  // The model also has a part for images, which text does not pass through.
  loader.rename_all("language_model.", "");
  loader.rename_all("model.language_model.", "model.");
  loader.skip_if([](const io::StoredTensor& tensor) {
    const auto has = [&](const char* part) { return tensor.name.find(part) != std::string::npos; };
    return has("vision_tower.") || has("multi_modal_projector.");
  });
  return read_gemma3_text(loader, text);
}

Decoder build_gemma(Loader& loader, const DecoderConfig& config) {
  Decoder decoder(loader, config);
  const Ropes ropes(loader, config.attention);
  for (size_t i = 0; i < config.layers.size(); ++i) {
    const Name at = layer_prefix(i);
    decoder.add(
        Attention(loader, config, config.layers[i], ropes,
                  {.prefix = at + Name{"", "self_attn."},
                   .input_norm = at + Name{"attn_norm", "input_layernorm"},
                   .output_norm = at + Name{"post_attention_norm", "post_attention_layernorm"}}));
    decoder.add(
        FeedForward(loader, config,
                    {.prefix = at + Name{"", "mlp."},
                     .input_norm = at + Name{"ffn_norm", "pre_feedforward_layernorm"},
                     .output_norm = at + Name{"post_ffw_norm", "post_feedforward_layernorm"}}));
  }
  return decoder;
}

}  // namespace qmill::models
