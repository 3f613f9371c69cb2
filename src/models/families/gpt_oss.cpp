// gpt-oss: attention with learned sinks and a window in every second layer, and experts with
// biases.
#include "models/blocks/attention.h"
#include "models/blocks/experts.h"
#include "models/families/families.h"
#include "models/load/rope_settings.h"

namespace qmill::models {
namespace {

void rename_ollamas_tensors(Loader& loader) {
  require<FileError>(!loader.find({"blk.0.ffn_gate_up_exps.weight", {}}), loader.checkpoint().name,
                     " has its experts in the layout of Ollama's first gpt-oss files, which qmill "
                     "does not implement: pull the model again");
  loader.rename_endings(".attn_out.weight", ".attn_output.weight");
  loader.rename_endings(".attn_out.bias", ".attn_output.bias");
  loader.rename_endings(".attn_sinks", ".attn_sinks.weight");
  loader.rename_endings(".ffn_norm.weight", ".post_attention_norm.weight");
}

}  // namespace

DecoderConfig read_gpt_oss(Loader& loader, Settings& settings) {
  if (architecture_of(loader.checkpoint()) == "gptoss") rename_ollamas_tensors(loader);
  DecoderConfig config = read_config(loader, settings,
                                     {.kv_heads = 8,
                                      .head_dim = 64,
                                      .context = 131072,
                                      .norm_eps = 1e-5,
                                      .rope_base = 150000,
                                      .attention_bias = true},
                                     {.rope_scaling = "yarn"});
  RopeConfig& rope = config.attention.rope;
  int window = 0;
  if (loader.is_gguf()) {
    window = settings.size("attention.sliding_window");
    read_experts(loader, settings, config,
                 settings.size("expert_feed_forward_length", config.feed_forward));
    // Most files were converted before GGUF could state this.
    if (auto* yarn = std::get_if<YarnRopeScaling>(&rope.scaling)) {
      yarn->truncate = settings.flag("rope.scaling.yarn_truncate", false);
    }
  } else {
    window = settings.count_or_null("sliding_window", 128);
    read_experts(loader, settings, config, config.feed_forward);
    config.experts.layout = ExpertLayout::kTransposed;
    if (!hf_rope_object(settings).unread())
      rope.scaling = YarnRopeScaling{32, 4096, 32, 1, /*truncate=*/false};
  }
  set_windows(settings, config, window, [](int layer) { return layer % 2 == 0; });
  config.attention.sinks = true;
  config.experts.biases = true;
  config.experts.swiglu = {.alpha = static_cast<float>(settings.positive("swiglu_alpha", 1.702)),
                           .beta = 1,
                           .limit = static_cast<float>(settings.positive("swiglu_limit", 7))};
  return config;
}

Decoder build_gpt_oss(Loader& loader, const DecoderConfig& config) {
  Decoder decoder(loader, config);
  const Ropes ropes(loader, config.attention);
  for (size_t i = 0; i < config.layers.size(); ++i) {
    const Name at = decoder.begin_layer(loader, i);
    decoder.add(
        Attention(loader, config, config.layers[i], ropes,
                  {at + Name{"", "self_attn."}, at + Name{"attn_norm", "input_layernorm"}}));
    decoder.add(Experts(
        loader, config,
        {at + Name{"", "mlp."}, at + Name{"post_attention_norm", "post_attention_layernorm"}}));
  }
  return decoder;
}

}  // namespace qmill::models
