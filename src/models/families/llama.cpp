// Llama, Mistral and Mixtral. GGUF calls all three "llama", up to Mistral 3.
#include "models/blocks/attention.h"
#include "models/blocks/experts.h"
#include "models/blocks/feed_forward.h"
#include "models/families/families.h"
#include "models/load/rope_settings.h"

namespace qmill::models {
namespace {

/// GGUF does not state the window of Mistral 7B v0.1 and its fine-tunes. Its later versions, which
/// have no window, differ in their RoPE base, and Llama differs in its sizes.
bool is_first_mistral(const DecoderConfig& config) {
  return config.layers.size() == 32 && config.feed_forward == 14336 && config.context == 32768 &&
         config.attention.rope.base == 10000;
}

DecoderConfig read_windowed(Loader& loader, Settings& settings, HfDefaults defaults,
                            int default_window) {
  defaults.kv_heads = 8;
  defaults.context = 131072;
  DecoderConfig config = read_config(loader, settings, defaults);
  set_windows(settings, config, settings.count_or_null("sliding_window", default_window),
              [](int) { return true; });
  return config;
}

}  // namespace

DecoderConfig read_llama(Loader& loader, Settings& settings) {
  DecoderConfig config = read_config(loader, settings, {});
  if (!loader.is_gguf()) {
    config.feed_forward_bias = settings.flag("mlp_bias", false);
    return config;
  }
  // Converting reorders the rows of Q and K so that a pair's channels are neighbours.
  config.attention.pairing = RopePairing::kAdjacent;
  if (settings.count("expert_count") > 0) {
    read_experts(loader, settings, config, config.feed_forward);
  } else if (is_first_mistral(config)) {
    for (LayerConfig& layer : config.layers) layer.window = 4096;
  }
  return config;
}

DecoderConfig read_mistral(Loader& loader, Settings& settings) {
  return read_windowed(loader, settings, {}, 4096);
}

DecoderConfig read_ministral_3(Loader& loader, Settings& settings) {
  DecoderConfig config = read_windowed(
      loader, settings, {.head_dim = 128, .norm_eps = 1e-5, .scales_queries = true}, 0);
  Settings rope = hf_rope_object(settings);
  config.attention.query_beta = static_cast<float>(rope.number("llama_4_scaling_beta"));
  config.attention.query_interval = rope.size("original_max_position_embeddings");
  return config;
}

DecoderConfig read_mistral_3(Loader& loader, Settings& settings) {
  if (!loader.is_gguf()) {
    // It takes images too, and nests the settings of one of two text models.
    Settings text = settings.within("text_config");
    const bool tied_head = settings.flag("tie_word_embeddings", true);
    DecoderConfig config =
        text.choice("model_type", "mistral", {"mistral", "ministral3"}) == "mistral"
            ? read_mistral(loader, text)
            : read_ministral_3(loader, text);
    config.tied_head |= tied_head;
    return config;
  }
  DecoderConfig config = read_llama(loader, settings);
  AttentionConfig& attention = config.attention;
  const char* ollamas = "rope.scaling_beta";
  attention.query_beta = static_cast<float>(
      settings.number(settings.spelling({"attention.temperature_scale", ollamas}), 0));
  if (attention.query_beta == 0) return config;
  const int original = settings.size("rope.scaling.original_context_length");
  attention.query_interval = original;
  // Ollama's converter at first left out Ministral 3's YaRN, whose amplitude is 1.
  if (settings.has(ollamas) && !settings.has("rope.scaling.type")) {
    attention.rope.scaling = YarnRopeScaling{.factor = 1.0 * config.context / original,
                                             .original_context = original,
                                             .mscale = 1,
                                             .mscale_all_dim = 1};
  }
  return config;
}

DecoderConfig read_mixtral(Loader& loader, Settings& settings) {
  DecoderConfig config = read_windowed(loader, settings, {.norm_eps = 1e-5, .rope_base = 1e6}, 0);
  read_experts(loader, settings, config, config.feed_forward);
  // transformers 5 uses the usual names when it saves its experts stacked.
  if (!loader.has_matrix({{}, "model.layers.0.mlp.gate"}))
    config.experts.layout = ExpertLayout::kNumbered;
  return config;
}

void add_feed_forward(Decoder& decoder, Loader& loader, const LayerConfig& layer,
                      const BlockNames& names) {
  if (layer.experts) {
    decoder.add(Experts(loader, decoder.config(), names));
  } else {
    decoder.add(FeedForward(loader, decoder.config(), names));
  }
}

Decoder build_llama(Loader& loader, const DecoderConfig& config) {
  Decoder decoder(loader, config);
  const Ropes ropes(loader, config.attention);
  const bool numbered = config.experts.layout == ExpertLayout::kNumbered;
  const Name mlp{"", numbered ? "block_sparse_moe." : "mlp."};
  for (size_t i = 0; i < config.layers.size(); ++i) {
    const Name at = decoder.begin_layer(loader, i);
    decoder.add(
        Attention(loader, config, config.layers[i], ropes,
                  {at + Name{"", "self_attn."}, at + Name{"attn_norm", "input_layernorm"}}));
    const BlockNames names{at + mlp, at + Name{"ffn_norm", "post_attention_layernorm"}};
    add_feed_forward(decoder, loader, config.layers[i], names);
  }
  return decoder;
}

}  // namespace qmill::models
