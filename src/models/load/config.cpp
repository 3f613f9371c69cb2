#include "models/load/config.h"

#include "args/experts.h"
#include "qmill/self_attention.h"

namespace qmill::models {
namespace {

constexpr int64_t kMaxLayers = 4096;

RopeConfig read_gguf_rope(Settings& settings, int head_dim, int context) {
  RopeConfig rope{.width = settings.size("rope.dimension_count", head_dim, head_dim),
                  .base = settings.number("rope.freq_base", 10000)};
  const std::string type =
      settings.choice("rope.scaling.type", "linear", {"none", "linear", "yarn"});
  const double factor =
      settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 0));
  const int original_context = settings.count("rope.scaling.original_context_length", context);
  if (type == "linear" && factor != 0) rope.scaling = LinearRopeScaling{factor};
  if (type == "yarn") {
    rope.scaling = YarnRopeScaling{factor, original_context,
                                   settings.number("rope.scaling.yarn_beta_fast", 32),
                                   settings.number("rope.scaling.yarn_beta_slow", 1),
                                   settings.flag("rope.scaling.yarn_truncate", true)};
  }
  settings.ignore("rope.scaling.finetuned");
  return rope;
}

DecoderConfig read_gguf_config(const Loader& loader, Settings& settings) {
  DecoderConfig config;
  config.layers.resize(settings.size("block_count", {}, kMaxLayers));
  config.hidden = settings.size("embedding_length");
  config.feed_forward = settings.size("feed_forward_length");
  std::optional<int64_t> embedded;  // A file need not state its vocabulary's size.
  if (const auto* table = loader.find({"token_embd.weight", {}}); table && !table->shape.empty()) {
    embedded = table->shape[0];
  }
  config.vocab = settings.size("vocab_size", embedded);
  config.context = settings.size("context_length");
  config.norm_eps = static_cast<float>(settings.positive("attention.layer_norm_rms_epsilon"));
  config.tied_head = true;

  AttentionConfig& attention = config.attention;
  attention.heads = settings.size("attention.head_count");
  attention.kv_heads = settings.size("attention.head_count_kv", attention.heads);
  attention.head_dim =
      settings.size("attention.key_length", config.hidden / attention.heads, kMaxHeadDim);
  attention.rope = read_gguf_rope(settings, attention.head_dim, config.context);
  // No setting tells of biases.
  attention.input_bias = loader.find({"blk.0.attn_q.bias", {}}) != nullptr;
  attention.output_bias = loader.find({"blk.0.attn_output.bias", {}}) != nullptr;
  config.feed_forward_bias = loader.find({"blk.0.ffn_up.bias", {}}) != nullptr;

  settings.only("attention.value_length", static_cast<double>(attention.head_dim));
  settings.only("attention.causal", true);
  settings.ignore("tensor_data_layout");
  return config;
}

RopeConfig read_main_hf_rope(Settings& settings, const DecoderConfig& config,
                             const HfDefaults& defaults) {
  // A model with two RoPEs nests them, and older versions of transformers wrote `rope_scaling`.
  const char* nested = "rope_parameters.full_attention";
  Settings newer = settings.within(settings.within(nested).unread() ? nested : "rope_parameters");
  const Settings older = settings.within("rope_scaling");
  RopeConfig rope = read_hf_rope(older.unread() ? older : newer, config,
                                 settings.number("rope_theta", defaults.rope_base),
                                 settings.number("partial_rotary_factor", defaults.rotated_share));
  const double stated_base = newer.number("rope_theta", rope.base);
  newer.expect(stated_base == rope.base, "rope_theta", stated_base,
               "rope_scaling overrides that: move its settings into rope_parameters");
  // Only an architecture that rotates part of a head by default heeds that setting.
  settings.expect(defaults.rotated_share < 1 || rope.width == config.attention.head_dim,
                  "partial_rotary_factor", "not 1");
  settings.only("rope_interleaved", false);

  const auto heed_outer_context = [&](auto& scaling) {  // It wins, as in transformers.
    if constexpr (requires { scaling.original_context; }) {
      scaling.original_context =
          settings.size("original_max_position_embeddings", scaling.original_context);
    }
  };
  if (!defaults.several_ropes) std::visit(heed_outer_context, rope.scaling);
  return rope;
}

DecoderConfig read_hf_config(Settings& settings, const HfDefaults& defaults) {
  DecoderConfig config;
  config.layers.resize(settings.size("num_hidden_layers", {}, kMaxLayers));
  config.hidden = settings.size("hidden_size");
  config.feed_forward = settings.size("intermediate_size");
  config.vocab = settings.size("vocab_size", defaults.vocab);
  config.context = settings.size("max_position_embeddings", defaults.context);
  config.norm_eps = static_cast<float>(settings.positive("rms_norm_eps", defaults.norm_eps));
  config.tied_head = settings.flag("tie_word_embeddings", defaults.tied_head);
  if (defaults.activation == Activation::kSilu) {
    settings.choice("hidden_act", "silu", {"silu", "swish"});
  } else {
    settings.choice("hidden_activation", "gelu_new", {"gelu_pytorch_tanh", "gelu_new"});
  }

  AttentionConfig& attention = config.attention;
  attention.heads = settings.size("num_attention_heads", defaults.heads);
  attention.kv_heads =
      settings.size("num_key_value_heads", defaults.kv_heads.value_or(attention.heads));
  attention.head_dim = settings.size(
      "head_dim", defaults.head_dim.value_or(config.hidden / attention.heads), kMaxHeadDim);
  attention.input_bias = attention.output_bias = settings.flag("attention_bias", false);

  attention.rope = read_main_hf_rope(settings, config, defaults);
  settings.only("is_causal", true);
  settings.only("use_bidirectional_attention", false);
  return config;
}

}  // namespace

DecoderConfig read_config(const Loader& loader, Settings& settings, const HfDefaults& defaults) {
  DecoderConfig config =
      loader.is_gguf() ? read_gguf_config(loader, settings) : read_hf_config(settings, defaults);
  config.activation = defaults.activation;
  const AttentionConfig& attention = config.attention;
  require<FileError>(attention.heads % attention.kv_heads == 0, loader.checkpoint().name, ": its ",
                     attention.kv_heads, " KV heads do not divide its ", attention.heads, " heads");
  return config;
}

RopeConfig read_hf_rope(Settings settings, const DecoderConfig& config, double base,
                        double rotated_share) {
  rotated_share = settings.number("partial_rotary_factor", rotated_share);
  settings.expect(rotated_share <= 1, "partial_rotary_factor", rotated_share, "must be at most 1");
  RopeConfig rope{.width = static_cast<int>(config.attention.head_dim * rotated_share),
                  .base = settings.number("rope_theta", base)};
  const Settings::Choices types = {"default", "linear", "llama3", "yarn"};
  const std::string type =
      settings.choice("rope_type", settings.choice("type", "default", types), types);
  const int original_context = settings.size("original_max_position_embeddings", config.context);
  if (type == "linear") rope.scaling = LinearRopeScaling{settings.number("factor")};
  if (type == "llama3") {
    rope.scaling = Llama3RopeScaling{settings.number("factor"), settings.number("low_freq_factor"),
                                     settings.number("high_freq_factor"), original_context};
  }
  if (type == "yarn") {
    rope.scaling =
        YarnRopeScaling{settings.number("factor"),           original_context,
                        settings.number("beta_fast", 32),    settings.number("beta_slow", 1),
                        settings.flag("truncate", true),     settings.number("mscale", 0),
                        settings.number("mscale_all_dim", 0)};
  }
  settings.refuse_unread();
  return rope;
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

void read_experts(const Loader& loader, Settings& settings, DecoderConfig& config, int width) {
  const char* hf_count = settings.has("num_experts") ? "num_experts" : "num_local_experts";
  const int count = settings.size(loader.is_gguf() ? "expert_count" : hf_count, {}, kMaxExperts);
  const char* used = loader.is_gguf() ? "expert_used_count" : "num_experts_per_tok";
  config.experts = {.count = count, .used = settings.size(used, {}, count), .width = width};
  for (LayerConfig& layer : config.layers) layer.experts = true;
}

}  // namespace qmill::models
