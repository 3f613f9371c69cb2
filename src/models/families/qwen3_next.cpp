// Qwen3-Next and Qwen3.5, whose architecture Qwen3.6 and 3.8 keep. Three layers in four mix tokens
// with the gated delta rule, and the fourth with attention behind an output gate.
#include <algorithm>

#include "models/blocks/attention.h"
#include "models/blocks/delta_net.h"
#include "models/families/families.h"

namespace qmill::models {
namespace {

constexpr int kMaxDim = GatedDeltaRuleArgs::kMaxHeadDim;

/// The checkpoint's own list, if it has one: for each layer, whether it is recurrent.
std::vector<int64_t> listed_layers(const Loader& loader, Settings& settings, const char* name) {
  if (loader.is_gguf()) {
    std::vector<int64_t> flags = settings.integers(name);
    // The draft layers follow the others.
    flags.resize(flags.size() -
                 std::min<size_t>(flags.size(), settings.count("nextn_predict_layers")));
    return flags;
  }
  std::vector<int64_t> flags;
  for (const std::string& type : settings.choices(name, {"linear_attention", "full_attention"})) {
    flags.push_back(type == "linear_attention");
  }
  return flags;
}

void read_layers(const Loader& loader, Settings& settings, DecoderConfig& config) {
  const char* name = loader.is_gguf() ? "attention.recurrent_layers" : "layer_types";
  const std::vector<int64_t> listed = listed_layers(loader, settings, name);
  settings.expect(listed.empty() || listed.size() == config.layers.size(), name,
                  concat("a list of ", listed.size()), "must name each layer");
  const int period = settings.size("full_attention_interval", 4);
  for (int layer = 0; layer < std::ssize(config.layers); ++layer) {
    config.layers[layer].recurrent =
        listed.empty() ? (layer + 1) % period != 0 : listed[layer] != 0;
  }
}

void read_gguf_delta(Settings& settings, DecoderConfig& config) {
  // GGUF reuses the names of Mamba's settings.
  const int heads = settings.size("ssm.time_step_rank");
  const int width = settings.size("ssm.inner_size", {}, int64_t{heads} * kMaxDim);
  settings.expect(width % heads == 0, "ssm.inner_size", width,
                  "must be a multiple of ssm.time_step_rank");
  config.delta = {settings.size("ssm.group_count"), heads,
                  settings.size("ssm.state_size", {}, kMaxDim), width / heads};
  config.conv_width = settings.size("ssm.conv_kernel", {}, CausalConvArgs::kMaxWidth);
}

void read_hf_delta(Settings& settings, DecoderConfig& config) {
  config.delta = {settings.size("linear_num_key_heads", 16),
                  settings.size("linear_num_value_heads", 32),
                  settings.size("linear_key_head_dim", 128, kMaxDim),
                  settings.size("linear_value_head_dim", 128, kMaxDim)};
  config.conv_width = settings.size("linear_conv_kernel_dim", 4, CausalConvArgs::kMaxWidth);
  settings.nullable({"output_gate_type"});
  settings.choice("output_gate_type", "silu", {"silu", "swish"});
}

DecoderConfig read_hybrid(Loader& loader, Settings& settings, int kv_heads,
                          bool tied_head = false) {
  DecoderConfig config = read_config(loader, settings,
                                     {.feed_forward = 5632,
                                      .kv_heads = kv_heads,
                                      .head_dim = 256,
                                      .context = 32768,
                                      .rotated_share = 0.25,
                                      .tied_head = tied_head},
                                     {.hybrid = true});
  read_layers(loader, settings, config);
  if (loader.is_gguf()) {
    read_gguf_delta(settings, config);
    loader.rename_endings(".ssm_dt", ".ssm_dt.bias");  // Ollama's name.
  } else {
    read_hf_delta(settings, config);
    settings.only("attn_output_gate", true);
    config.norm_offset = 1;  // Converting to GGUF adds it.
  }
  require<FileError>(config.delta.value_heads % config.delta.key_heads == 0,
                     loader.checkpoint().name, ": its ", config.delta.key_heads,
                     " key heads do not divide its ", config.delta.value_heads, " value heads");
  config.attention.head_norms = config.attention.output_gate = true;
  find_attention_tensors(loader, config);
  return config;
}

void read_experts_and_shared(const Loader& loader, Settings& settings, DecoderConfig& config) {
  const bool gguf = loader.is_gguf();
  read_experts(loader, settings, config,
               gguf ? settings.size("expert_feed_forward_length")
                    : settings.size("moe_intermediate_size", 512));
  config.experts.shared_width = gguf ? settings.size("expert_shared_feed_forward_length")
                                     : settings.size("shared_expert_intermediate_size", 512);
}

DecoderConfig read_qwen3_5_text(Loader& loader, Settings& outer, bool experts) {
  // A model that also takes images nests its text model's settings, but may leave this one outside.
  const bool tied_head = outer.flag("tie_word_embeddings", false);
  Settings nested = outer.within("text_config");
  Settings& settings = nested.unread() ? nested : outer;
  DecoderConfig config = read_hybrid(loader, settings, experts ? 2 : 4, tied_head);
  config.tied_head |= tied_head;
  if (experts) read_experts_and_shared(loader, settings, config);
  config.delta.tiled = loader.is_gguf() && settings.flag("ssm.v_head_reordered", true);
  return config;
}

}  // namespace

DecoderConfig read_qwen3_5(Loader& loader, Settings& settings) {
  return read_qwen3_5_text(loader, settings, /*experts=*/false);
}

DecoderConfig read_qwen3_5_moe(Loader& loader, Settings& settings) {
  return read_qwen3_5_text(loader, settings, /*experts=*/true);
}

DecoderConfig read_qwen3_next(Loader& loader, Settings& settings) {
  DecoderConfig config = read_hybrid(loader, settings, 2);
  config.delta.fused = true;
  read_experts_and_shared(loader, settings, config);
  if (!loader.is_gguf()) read_sparse_layers(settings, config, /*renormalize=*/true);
  return config;
}

Decoder build_qwen3_next(Loader& loader, const DecoderConfig& config) {
  Decoder decoder(loader, config);
  const Ropes ropes(loader, config.attention);
  for (size_t i = 0; i < config.layers.size(); ++i) {
    const Name at = decoder.begin_layer(loader, i);
    const Name norm = at + Name{"attn_norm", "input_layernorm"};
    if (config.layers[i].recurrent) {
      decoder.add(DeltaNet(loader, config, {at + Name{"", "linear_attn."}, norm}));
    } else {
      decoder.add(
          Attention(loader, config, config.layers[i], ropes, {at + Name{"", "self_attn."}, norm}));
    }
    const BlockNames names{at + Name{"", "mlp."},
                           at + Name{"post_attention_norm", "post_attention_layernorm"}};
    add_feed_forward(decoder, loader, config.layers[i], names);
  }
  return decoder;
}

}  // namespace qmill::models
