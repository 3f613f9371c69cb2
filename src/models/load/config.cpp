#include "models/load/config.h"

#include <algorithm>

#include "args/experts.h"
#include "models/load/rope_settings.h"
#include "models/load/text_model.h"
#include "qmill/self_attention.h"

namespace qmill::models {
namespace {

constexpr int64_t kMaxLayers = 4096;

/// A size that GGUF may also state as a list, with an entry for each layer. A hybrid model's list
/// has 0 for its recurrent layers.
int size_of_all_layers(Settings& settings, const char* name, int fallback, bool hybrid) {
  if (!settings.is_list(name)) return settings.size(name, fallback);
  std::vector<int64_t> sizes = settings.integers(name);
  if (hybrid) std::erase(sizes, 0);
  const auto is_usable = [&](int64_t size) {
    return size == sizes[0] && size >= 1 && size <= Settings::kMaxSize;
  };
  settings.expect(!sizes.empty() && std::ranges::all_of(sizes, is_usable), name, "a list",
                  "qmill needs one positive size for all layers");
  return static_cast<int>(sizes[0]);
}

/// A size that GGUF states once, or as a list for the layers' `own`. Returns the last layer's.
int size_by_layer(Settings& settings, const char* name, DecoderConfig& config,
                  int LayerConfig::*own) {
  if (!settings.is_list(name)) return settings.size(name);
  const std::vector<int64_t> sizes = settings.integers(name);
  const auto is_usable = [](int64_t size) { return size >= 1 && size <= Settings::kMaxSize; };
  settings.expect(sizes.size() == config.layers.size() && std::ranges::all_of(sizes, is_usable),
                  name, "a list", "must have a positive size for each layer");
  for (size_t i = 0; i < sizes.size(); ++i) config.layers[i].*own = static_cast<int>(sizes[i]);
  return config.layers.back().*own;
}

DecoderConfig read_gguf_config(Loader& loader, Settings& settings, const GgufDefaults& defaults) {
  DecoderConfig config;
  config.layers.resize(settings.size("block_count", {}, kMaxLayers));
  skip_draft_layers(loader, settings, config);
  for (const auto& [name, tensor] : loader.unused()) loader.require_implemented(*tensor);
  config.hidden = settings.size("embedding_length");
  if (const char* width = "feed_forward_length"; defaults.uneven) {
    config.feed_forward = size_by_layer(settings, width, config, &LayerConfig::feed_forward);
  } else {
    // A model whose experts state their own width has no use for this one.
    config.feed_forward = settings.has("expert_feed_forward_length") && settings.count(width) == 0
                              ? settings.size("expert_feed_forward_length")
                              : settings.size(width);
  }
  // A file need not state its vocabulary's size.
  config.vocab =
      settings.size("vocab_size", loader.rows_of({"token_embd.weight", {}}, Settings::kMaxSize));
  config.context = settings.size("context_length");
  config.norm_eps =
      static_cast<float>(settings.positive("attention.layer_norm_rms_epsilon", defaults.norm_eps));
  config.tied_head = true;

  AttentionConfig& attention = config.attention;
  attention.heads = settings.size("attention.head_count");
  const char* kv_heads = "attention.head_count_kv";
  attention.kv_heads =
      defaults.uneven ? size_by_layer(settings, kv_heads, config, &LayerConfig::kv_heads)
                      : size_of_all_layers(settings, kv_heads, attention.heads, defaults.hybrid);
  attention.head_dim =
      settings.size(settings.spelling({"attention.key_length", "attention.head_dim"}),
                    config.hidden / attention.heads, kMaxHeadDim);
  attention.rope = read_gguf_rope(settings, config, defaults);
  config.feed_forward_bias = loader.find({"blk.0.ffn_up.bias", {}}) != nullptr;

  settings.only("attention.value_length", static_cast<double>(attention.head_dim));
  settings.only("attention.causal", true);
  const int64_t pooling = settings.integer("pooling_type", 0);
  settings.expect(pooling <= 0, "pooling_type", pooling,
                  "so the model embeds or ranks text, which qmill does not do");
  if (settings.count("expert_count") == 0) settings.only("expert_used_count", 0.0);
  settings.ignore("attention.layer_norm_epsilon");  // These families have RMS norms alone.
  settings.ignore("tensor_data_layout");
  keep_text_settings(settings);
  for (const std::string& doubt : settings.doubts()) loader.warn(doubt);
  return config;
}

DecoderConfig read_hf_config(Loader& loader, Settings& settings, const HfDefaults& defaults) {
  DecoderConfig config;
  config.layers.resize(settings.size("num_hidden_layers", defaults.layers, kMaxLayers));
  config.hidden = settings.size("hidden_size", defaults.hidden);
  config.feed_forward = settings.size("intermediate_size", defaults.feed_forward);
  config.vocab = settings.size("vocab_size", defaults.vocab);
  config.context = settings.size("max_position_embeddings", defaults.context);
  config.norm_eps = static_cast<float>(settings.positive("rms_norm_eps", defaults.norm_eps));
  config.tied_head = settings.flag("tie_word_embeddings", defaults.tied_head);
  // Of two names for one tensor, safetensors' `save_model` keeps the first in the alphabet.
  if (config.tied_head && !loader.has_matrix({{}, "model.embed_tokens"}))
    loader.rename_all("lm_head.weight", "model.embed_tokens.weight");
  if (defaults.activation == Activation::kSilu) {
    settings.choice("hidden_act", "silu", {"silu", "swish"});
  } else {
    settings.choice("hidden_activation", "gelu_new", {"gelu_pytorch_tanh", "gelu_new"});
  }

  AttentionConfig& attention = config.attention;
  attention.heads = settings.size("num_attention_heads", defaults.heads);
  // In transformers, a null for either of these means that it follows from the other sizes.
  const auto size_or = [&](const char* name, std::optional<int64_t> usual, int64_t implied,
                           int64_t most) {
    settings.nullable({name});
    return settings.size(name, settings.is_null(name) ? implied : usual.value_or(implied), most);
  };
  attention.kv_heads =
      size_or("num_key_value_heads", defaults.kv_heads, attention.heads, Settings::kMaxSize);
  attention.head_dim =
      size_or("head_dim", defaults.head_dim, config.hidden / attention.heads, kMaxHeadDim);
  attention.input_bias = settings.flag("attention_bias", defaults.attention_bias);

  attention.rope = read_hf_rope(settings, config, defaults);
  settings.only("is_causal", true);
  if (const char* name = "use_bidirectional_attention"; settings.is_text(name)) {
    settings.choice(name, {}, {"vision"});  // That concerns only the tokens of an image.
  } else {
    settings.only(name, false);
  }
  return config;
}

}  // namespace

AttentionConfig AttentionConfig::of(const LayerConfig& layer) const {
  AttentionConfig own = *this;
  if (layer.kv_heads > 0) own.kv_heads = layer.kv_heads;
  if (layer.head_dim > 0) own.head_dim = layer.head_dim;
  return own;
}

DecoderConfig read_config(Loader& loader, Settings& settings, const HfDefaults& defaults,
                          const GgufDefaults& gguf_defaults) {
  keep_text_tensors(loader);
  DecoderConfig config = loader.is_gguf() ? read_gguf_config(loader, settings, gguf_defaults)
                                          : read_hf_config(loader, settings, defaults);
  config.activation = defaults.activation;
  if (!gguf_defaults.hybrid && !gguf_defaults.uneven) find_attention_tensors(loader, config);
  // Within the trained context it changes nothing. Past it, each length has its own frequencies.
  require(!std::holds_alternative<DynamicRopeScaling>(config.attention.rope.scaling) ||
              loader.context() <= config.context,
          "context is ", loader.context(), ", and qmill implements the dynamic RoPE scaling of ",
          loader.checkpoint().name, " only up to its trained context of ", config.context);
  return config;
}

void find_attention_tensors(Loader& loader, DecoderConfig& config) {
  AttentionConfig& attention = config.attention;
  for (const LayerConfig& layer : config.layers) {
    const int kv_heads = attention.of(layer).kv_heads;
    require<FileError>(attention.heads % kv_heads == 0, loader.checkpoint().name, ": its ",
                       kv_heads, " KV heads do not divide its ", attention.heads, " heads");
  }
  if (loader.is_gguf()) split_fused_qkv(loader, config);
  const auto first = std::ranges::find(config.layers, false, &LayerConfig::recurrent);
  const Name at = layer_prefix(first - config.layers.begin()) + Name{"", "self_attn."};
  // No setting in GGUF tells of biases.
  if (loader.is_gguf()) attention.input_bias = loader.find(at + "attn_q.bias") != nullptr;
  // A Qwen2 that was renamed to Llama has no bias here, and transformers fills in zeros.
  attention.output_bias = (loader.is_gguf() || attention.input_bias) &&
                          loader.find(at + Name{"attn_output.bias", "o_proj.bias"});
}

void set_windows(Settings& settings, DecoderConfig& config, int window,
                 const std::function<bool(int layer)>& slides) {
  const auto types = settings.choices("layer_types", {"full_attention", "sliding_attention"});
  settings.expect(types.empty() || types.size() == config.layers.size(), "layer_types",
                  concat("a list of ", types.size()), "must name each layer");
  for (int layer = 0; layer < std::ssize(config.layers); ++layer) {
    if (types.empty() ? slides(layer) : types[layer] == "sliding_attention") {
      config.layers[layer].window = window;
    }
  }
}

void read_window_pattern(Settings& settings, DecoderConfig& config, int window, const char* pattern,
                         int period) {
  if (!settings.is_list(pattern)) {
    return set_windows(settings, config, window, [&](int layer) {
      return (layer + 1) % settings.size(pattern, period) != 0;
    });
  }
  const std::vector<int64_t> slides = settings.integers(pattern);
  settings.expect(slides.size() == config.layers.size(), pattern,
                  concat("a list of ", slides.size()), "must have a flag for each layer");
  set_windows(settings, config, window, [&](int layer) { return slides[layer] != 0; });
}

void read_experts(const Loader& loader, Settings& settings, DecoderConfig& config, int width) {
  const char* hf_count = settings.has("num_experts") ? "num_experts" : "num_local_experts";
  const int count = settings.size(loader.is_gguf() ? "expert_count" : hf_count, {}, kMaxExperts);
  const char* hf_used = settings.has("top_k_experts") ? "top_k_experts" : "num_experts_per_tok";
  const char* used = loader.is_gguf() ? "expert_used_count" : hf_used;
  config.experts = {.count = count, .used = settings.size(used, {}, count), .width = width};
  for (LayerConfig& layer : config.layers) layer.experts = true;
  if (!loader.is_gguf()) return;
  // Each of these has the value 1 for a plain softmax over all experts.
  for (const char* name : {"expert_gating_func", "expert_group_count", "expert_group_used_count",
                           "expert_weights_scale"}) {
    settings.only(name, 1.0);
  }
  config.experts.renormalize =
      settings.flag(settings.spelling({"expert_weights_norm", "norm_top_k_prob"}), true);
}

void read_sparse_layers(Settings& settings, DecoderConfig& config, bool renormalize) {
  config.experts.renormalize = settings.flag("norm_topk_prob", renormalize);
  const int period = settings.size("decoder_sparse_step", 1);
  const std::vector<int64_t> dense = settings.integers("mlp_only_layers");
  for (int layer = 0; layer < std::ssize(config.layers); ++layer) {
    config.layers[layer].experts = (layer + 1) % period == 0 && !std::ranges::count(dense, layer);
  }
}

}  // namespace qmill::models
