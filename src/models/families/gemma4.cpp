// Gemma 4. Its layers without a window have wider heads, of which RoPE turns a quarter, and in the
// large models their keys also serve as values. One model has experts beside each feed-forward. The
// small ones have per-layer embeddings, and their last layers read the caches of earlier ones.
#include <cmath>
#include <map>
#include <set>

#include "models/blocks/attention.h"
#include "models/blocks/dense_and_experts.h"
#include "models/families/families.h"
#include "models/load/rope_settings.h"
#include "models/load/stop_ids.h"

namespace qmill::models {
namespace {

constexpr int kPeriod = 6;  ///< The last layer of each so many has no window.

/// The defaults in which transformers' two classes differ.
struct Variant {
  int context;
  int window;
  int layer_input;
};

/// Makes the last layers, as many as the setting `name` says, read the caches of earlier ones.
void share_caches(Settings& settings, const char* name, DecoderConfig& config) {
  const int64_t first = std::ssize(config.layers) - settings.count(name);
  std::set<int> windows;
  for (int64_t i = 0; i < std::ssize(config.layers); ++i) {
    LayerConfig& layer = config.layers[i];
    if (i < first) {
      windows.insert(layer.window);
    } else {
      settings.expect(windows.contains(layer.window), name, settings.count(name),
                      concat("leaves layer ", i, " no earlier layer of its kind to share with"));
      layer.projections = RowHeads::kQ;
    }
  }
}

void read_gguf_layers(Loader& loader, Settings& settings, DecoderConfig& config) {
  read_window_pattern(settings, config, settings.size("attention.sliding_window"),
                      "attention.sliding_window_pattern", kPeriod);
  const int head_dim = settings.size("attention.key_length_swa", {}, kMaxHeadDim);
  settings.only("attention.value_length_swa", static_cast<double>(head_dim));
  config.attention.window_rope =
      RopeConfig{settings.size("rope.dimension_count_swa", head_dim, head_dim),
                 settings.positive("rope.freq_base_swa", 10000)};
  for (LayerConfig& layer : config.layers) layer.head_dim = layer.window > 0 ? head_dim : 0;
  find_attention_tensors(loader, config);
  for (size_t i = 0; i < config.layers.size(); ++i) {
    if (config.layers[i].window == 0 && !loader.has_matrix(layer_prefix(i) + "attn_v"))
      config.layers[i].projections = RowHeads::kQk;
  }
  share_caches(settings, "attention.shared_kv_layers", config);
  config.layer_input = settings.count("embedding_length_per_layer_input");
  if (loader.has_matrix(layer_prefix(0) + "ffn_gate_inp")) {
    read_experts(loader, settings, config, settings.size("expert_feed_forward_length"));
  } else {
    settings.ignore_all("expert_");
  }
}

/// The heads of the layers without a window. The published files state them once, and transformers
/// saves them for each such layer, under its number with leading zeros.
void read_hf_global_heads(Settings& settings, DecoderConfig& config, bool keys_are_values) {
  AttentionConfig& attention = config.attention;
  for (LayerConfig& layer : config.layers) {
    if (layer.window == 0) continue;
    layer.head_dim = attention.head_dim;
    layer.kv_heads = attention.kv_heads;
  }
  Settings by_layer = settings.within("per_layer_config");
  if (!by_layer.unread() && !settings.is_null("per_layer_config")) {
    attention.head_dim = settings.size("global_head_dim", 512, kMaxHeadDim);
    if (const char* name = "num_global_key_value_heads"; keys_are_values && settings.has(name))
      attention.kv_heads = settings.size(name);
    return;
  }
  const size_t digits = std::to_string(config.layers.size() - 1).size();
  const auto key = [&](size_t layer, const char* name) {
    const std::string number = std::to_string(layer);
    return by_layer.spelling({concat(std::string(digits - number.size(), '0'), number, ".", name),
                              concat(number, ".", name)});
  };
  const int window_dim = attention.head_dim;
  attention.head_dim =
      by_layer.size(key(config.layers.size() - 1, "head_dim"), window_dim, kMaxHeadDim);
  for (size_t i = 0; i < config.layers.size(); ++i) {
    const int head_dim = by_layer.size(key(i, "head_dim"), window_dim);
    by_layer.expect(head_dim == attention.of(config.layers[i]).head_dim, key(i, "head_dim"),
                    head_dim,
                    "qmill needs one size for the layers with a window, and one for the others");
    config.layers[i].kv_heads = by_layer.size(key(i, "num_key_value_heads"), attention.kv_heads);
  }
  by_layer.refuse_unread();
}

void read_hf_layers(Loader& loader, Settings& settings, DecoderConfig& config,
                    const HfDefaults& defaults, const Variant& variant) {
  set_windows(settings, config, settings.size("sliding_window", variant.window),
              [](int layer) { return (layer + 1) % kPeriod != 0; });
  config.layers.back().window = 0;  // Whatever the list says, as in transformers.
  const bool keys_are_values = settings.flag("attention_k_eq_v", false);
  AttentionConfig& attention = config.attention;
  attention.window_rope = read_hf_window_rope(settings, config, 10000);
  read_hf_global_heads(settings, config, keys_are_values);
  attention.rope = hf_rope_object(settings).unread()
                       ? read_hf_rope(settings, config, defaults)  // Again, for the wider heads.
                       : proportional_rope(attention.head_dim, defaults.rope_base, 0.25);
  find_attention_tensors(loader, config);

  for (LayerConfig& layer : config.layers) {
    if (keys_are_values && layer.window == 0) layer.projections = RowHeads::kQk;
  }
  share_caches(settings, "num_kv_shared_layers", config);
  const bool doubles = settings.flag("use_double_wide_mlp", false);
  for (LayerConfig& layer : config.layers) {
    if (doubles && layer.projections == RowHeads::kQ) layer.feed_forward = 2 * config.feed_forward;
  }
  config.layer_input = settings.count_or_null("hidden_size_per_layer_input", variant.layer_input);
  if (settings.flag("enable_moe_block", false)) {
    const std::string width =
        settings.spelling({"moe_intermediate_size", "expert_intermediate_size"});
    read_experts(loader, settings, config, settings.size(width));
  }
}

/// The published checkpoints keep K and V for the layers that read another's cache, and never use
/// them. So do adapters that were trained on them.
void skip_shared_projections(Loader& loader, const DecoderConfig& config) {
  for (size_t i = 0; i < config.layers.size(); ++i) {
    if (config.layers[i].projections != RowHeads::kQ) continue;
    const Name at = layer_prefix(i) + Name{"", "self_attn."};
    loader.skip_module(at + Name{"attn_k_norm", "k_norm"});
    for (const Name& module : {at + Name{"attn_k", "k_proj"}, at + Name{"attn_v", "v_proj"}}) {
      loader.skip_module(module);
      loader.low_rank(module, config.attention.of(config.layers[i]).kv_width(), config.hidden);
    }
  }
}

DecoderConfig read_variant(Loader& loader, Settings& outer, const Variant& variant) {
  // A model that also takes images nests its text model's settings.
  Settings nested = outer.within("text_config");
  Settings& settings = nested.unread() ? nested : outer;
  const HfDefaults defaults{.layers = 30,
                            .hidden = 2304,
                            .feed_forward = 9216,
                            .heads = 8,
                            .kv_heads = 4,
                            .head_dim = 256,
                            .vocab = 262144,
                            .context = variant.context,
                            .rope_base = 1e6,
                            .several_ropes = true,
                            .tied_head = true,
                            .activation = Activation::kGeluTanh};
  DecoderConfig config =
      read_config(loader, settings, defaults, {.rope_base = 1e6, .uneven = true});
  if (loader.is_gguf()) {
    read_gguf_layers(loader, settings, config);
  } else {
    read_hf_layers(loader, settings, config, defaults, variant);
  }
  skip_shared_projections(loader, config);
  config.attention.scale = 1;
  config.attention.head_norms = config.attention.value_norm = true;
  config.experts.scaled_router = true;
  config.embedding_scale = std::sqrt(static_cast<float>(config.hidden));
  config.logit_cap = settings.number_or_null("final_logit_softcapping", 0);
  config.suppressed_ids = suppressed_ids(loader.checkpoint());
  return config;
}

}  // namespace

DecoderConfig read_gemma4(Loader& loader, Settings& settings) {
  return read_variant(loader, settings, {.context = 131072, .window = 512, .layer_input = 256});
}

DecoderConfig read_gemma4_unified(Loader& loader, Settings& settings) {
  return read_variant(loader, settings, {.context = 262144, .window = 1024, .layer_input = 0});
}

Decoder build_gemma4(Loader& loader, const DecoderConfig& config) {
  Decoder decoder(loader, config);
  const Ropes ropes(loader, config.attention);
  std::map<int, size_t> lenders;  // For each window, the last block with a cache of its own.
  for (size_t i = 0; i < config.layers.size(); ++i) {
    const LayerConfig& layer = config.layers[i];
    const Name at = decoder.begin_layer(loader, i);
    if (layer.projections != RowHeads::kQ) lenders[layer.window] = decoder.blocks();
    decoder.add(
        Attention(loader, config, layer, ropes,
                  {.prefix = at + Name{"", "self_attn."},
                   .input_norm = at + Name{"attn_norm", "input_layernorm"},
                   .output_norm = at + Name{"post_attention_norm", "post_attention_layernorm"}},
                  decoder.blocks() - lenders.at(layer.window)));

    const Name scalar =
        at + Name{"layer_output_scale.weight", "layer_scalar"};  // It ends the layer.
    BlockNames names{.prefix = at + Name{"", "mlp."},
                     .input_norm = at + Name{"ffn_norm", "pre_feedforward_layernorm"},
                     .output_norm = at + Name{"post_ffw_norm", "post_feedforward_layernorm"}};
    if (config.layer_input == 0) names.residual_scale = scalar;
    if (layer.experts) {
      decoder.add(DenseAndExperts(loader, config, layer, at, names));
    } else {
      decoder.add(FeedForward(loader, config, names, layer));
    }
    if (config.layer_input == 0) continue;
    decoder.add(LayerInput(loader, config, i,
                           {at, {}, at + Name{"post_norm", "post_per_layer_input_norm"}, scalar}));
  }
  return decoder;
}

}  // namespace qmill::models
