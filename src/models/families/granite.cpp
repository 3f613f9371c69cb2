// Granite is Llama with four multipliers: of the embedding, of attention's scores, of what each
// block adds to the residual stream, and of the logits.
#include "models/families/families.h"

namespace qmill::models {
namespace {

void read_hf_multipliers(Settings& settings, DecoderConfig& config) {
  const auto read = [&](const char* name) {
    return static_cast<float>(settings.positive(name, 1));
  };
  config.embedding_scale = read("embedding_multiplier");
  config.attention.scale = read("attention_multiplier");
  config.block_scale = read("residual_multiplier");
  config.logit_scale = 1 / read("logits_scaling");
}

void read_gguf_multipliers(Settings& settings, DecoderConfig& config) {
  // As in llama.cpp, 0 stands for Llama's value.
  const auto read = [&](const char* name) -> std::optional<float> {
    const auto value = static_cast<float>(settings.number(name, 0));
    return value == 0 ? std::nullopt : std::optional(value);
  };
  config.embedding_scale = read("embedding_scale").value_or(1);
  config.attention.scale = read("attention.scale");
  config.block_scale = read("residual_scale").value_or(1);
  config.logit_scale = 1 / read("logit_scale").value_or(1);
}

}  // namespace

DecoderConfig read_granite(Loader& loader, Settings& settings) {
  DecoderConfig config = read_config(loader, settings, {});
  if (!loader.is_gguf()) {
    read_hf_multipliers(settings, config);
    config.feed_forward_bias = settings.flag("mlp_bias", false);
    return config;
  }
  read_gguf_multipliers(settings, config);
  config.attention.pairing = RopePairing::kAdjacent;
  settings.only("rope.scaling.finetuned", true);  // llama.cpp's switch for Granite's RoPE.
  settings.only("expert_count", 0.0);
  // Granite 4 states these though it has neither Mamba layers nor experts.
  settings.ignore_all("ssm.");
  settings.ignore("expert_shared_feed_forward_length");
  return config;
}

DecoderConfig read_granite_4(Loader& loader, Settings& settings) {
  DecoderConfig config = read_config(loader, settings, {});
  read_hf_multipliers(settings, config);
  const auto types = settings.choices("layer_types", {"attention", "full_attention"});
  settings.expect(types.size() == config.layers.size(), "layer_types",
                  concat("a list of ", types.size()), "must name each layer");
  const int experts = settings.count("num_local_experts", 8);
  settings.expect(experts == 0, "num_local_experts", experts);
  settings.choice("position_embedding_type", "nope", {"rope"});

  // Its feed-forward is the shared expert of a mixture that has no others.
  const int64_t width = config.feed_forward = settings.size("shared_intermediate_size", 1024);
  for (size_t i = 0; i < config.layers.size(); ++i) {
    const Name at = layer_prefix(i);
    const Name both = at + "shared_mlp.input_linear";
    const Name gate = at + "mlp.gate_proj", up = at + "mlp.up_proj";
    if (!loader.find(both + ".weight_scale")) {
      loader.split(both + ".weight", {2 * width, config.hidden},
                   {{gate + ".weight", width}, {up + ".weight", width}});
    }
    loader.split_rest(both, {{gate, width}, {up, width}});
    loader.rename_all(at.hf + "shared_mlp.output_linear.", at.hf + "mlp.down_proj.");
  }
  return config;
}

/// The stream holds the residual divided by `block_scale`, so that blocks add to it as Llama's do.
/// Only RMS norms read it, and they undo that if their epsilon is scaled to match.
Decoder build_granite(Loader& loader, const DecoderConfig& config) {
  DecoderConfig divided = config;
  divided.embedding_scale /= config.block_scale;
  divided.norm_eps /= config.block_scale * config.block_scale;
  divided.block_scale = 1;
  return build_llama(loader, divided);
}

}  // namespace qmill::models
