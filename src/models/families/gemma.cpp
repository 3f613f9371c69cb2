// Gemma 2 and 3: a norm on both sides of each block, and a window in most layers.
#include <algorithm>
#include <cmath>

#include "models/blocks/attention.h"
#include "models/blocks/feed_forward.h"
#include "models/families/families.h"
#include "models/load/rope_settings.h"

namespace qmill::models {
namespace {

struct Generation {
  HfDefaults defaults;
  GgufDefaults gguf_defaults{};
  int period;           ///< The last layer of each so many has no window.
  int gguf_window = 0;  ///< For a file that states none.
  double attention_cap = 0;
  double logit_cap = 0;
  int layers_of_27b;
  int hidden_of_27b;
};

constexpr Generation kGemma2{.defaults = {.vocab = 256000, .context = 8192},
                             .period = 2,
                             .gguf_window = 4096,
                             .attention_cap = 50,
                             .logit_cap = 30,
                             .layers_of_27b = 46,
                             .hidden_of_27b = 4608};
constexpr Generation kGemma3{
    .defaults = {.vocab = 262208, .context = 131072, .rope_base = 1e6, .several_ropes = true},
    .gguf_defaults = {.norm_eps = 1e-6, .rope_base = 1e6},
    .period = 6,
    .layers_of_27b = 62,
    .hidden_of_27b = 5376};

/// GGUF does not state the scores' scale, which is unusual in the 27B model. llama.cpp tells that
/// model by its layers. Merging and pruning change those, but neither its width nor the heads of
/// 256 that all the smaller models have.
bool is_27b(const DecoderConfig& config, const Generation& generation) {
  return config.hidden == generation.hidden_of_27b ||
         (std::ssize(config.layers) == generation.layers_of_27b &&
          config.attention.head_dim != 256);
}

/// Ollama's converter misstates two of Gemma 3's settings, and its runtime makes up for that.
void correct_ollama(const Settings& settings, DecoderConfig& config) {
  // Until December 2025 it gave a cap of 30 to models that have none.
  const bool early = settings.has("rope.global.freq_base");
  if (early && config.logit_cap == 30) config.logit_cap = 0;

  // It drops the linear scaling of the 4B, 12B and 27B models. Their context is 131072, although
  // its first files say 8192.
  const bool ollama = early || settings.has("rope.local.freq_base") ||
                      settings.has("mm.tokens_per_image") ||
                      !settings.has("attention.layer_norm_rms_epsilon");
  const size_t layers = config.layers.size();
  const bool large = config.context >= 131072 || layers == 34 || layers == 48 || layers == 62;
  if (ollama && large && !settings.has("rope.scaling.type") &&
      !settings.has("rope.scaling.factor")) {
    config.attention.rope.scaling = LinearRopeScaling{8};
  }
}

DecoderConfig read_gemma(Loader& loader, Settings& settings, Generation generation) {
  HfDefaults& defaults = generation.defaults;
  defaults.layers = 26;
  defaults.hidden = 2304;
  defaults.feed_forward = 9216;
  defaults.heads = 8;
  defaults.kv_heads = 4;
  defaults.head_dim = 256;
  defaults.tied_head = true;
  defaults.activation = Activation::kGeluTanh;
  DecoderConfig config = read_config(loader, settings, defaults, generation.gguf_defaults);
  config.embedding_scale = std::sqrt(static_cast<float>(config.hidden));
  config.logit_cap = settings.number_or_null("final_logit_softcapping", generation.logit_cap);
  AttentionConfig& attention = config.attention;
  attention.soft_cap = settings.number_or_null("attn_logit_softcapping", generation.attention_cap);

  if (loader.is_gguf()) {
    read_window_pattern(settings, config,
                        settings.count("attention.sliding_window", generation.gguf_window),
                        "attention.sliding_window_pattern", generation.period);
    if (is_27b(config, generation)) {
      const int share = std::max(config.hidden / attention.heads, 1);
      attention.scale = 1 / std::sqrt(static_cast<float>(share));
    }
  } else {
    read_window_pattern(settings, config, settings.count_or_null("sliding_window", 4096),
                        "sliding_window_pattern", generation.period);
    attention.scale = 1 / std::sqrt(settings.positive("query_pre_attn_scalar", 256));
    config.norm_offset = 1;  // Converting to GGUF adds it.
  }
  return config;
}

DecoderConfig read_gemma3_text(Loader& loader, Settings& settings) {
  DecoderConfig config = read_gemma(loader, settings, kGemma3);
  AttentionConfig& attention = config.attention;
  settings.expect(attention.soft_cap == 0, "attn_logit_softcapping", attention.soft_cap);
  attention.head_norms = true;
  if (loader.is_gguf()) {
    const std::string base = settings.spelling({"rope.freq_base_swa", "rope.local.freq_base"});
    attention.window_rope = RopeConfig{attention.rope.width, settings.positive(base, 10000)};
    correct_ollama(settings, config);
  } else {
    attention.window_rope = read_hf_window_rope(settings, config, 10000);
  }
  return config;
}

}  // namespace

DecoderConfig read_gemma2(Loader& loader, Settings& settings) {
  return read_gemma(loader, settings, kGemma2);
}

DecoderConfig read_gemma3(Loader& loader, Settings& settings) {
  // A model that also takes images nests these settings.
  Settings text = settings.within("text_config");
  return read_gemma3_text(loader, text.unread() ? text : settings);
}

Decoder build_gemma(Loader& loader, const DecoderConfig& config) {
  Decoder decoder(loader, config);
  const Ropes ropes(loader, config.attention);
  for (size_t i = 0; i < config.layers.size(); ++i) {
    const Name at = decoder.begin_layer(loader, i);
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
