// Qwen2 is Llama with biases on Q, K and V. Qwen3 has a norm on each head of Q and K instead.
#include "models/families/families.h"

namespace qmill::models {
namespace {

/// The layers from `max_window_layers` on may have a window.
DecoderConfig read_qwen(Loader& loader, Settings& settings, HfDefaults defaults,
                        std::optional<int> first_sliding = {}) {
  defaults.context = 32768;
  DecoderConfig config = read_config(loader, settings, defaults);
  if (settings.flag("use_sliding_window", false)) {
    const int first = first_sliding ? *first_sliding : settings.count("max_window_layers", 28);
    set_windows(settings, config, settings.count_or_null("sliding_window", 4096),
                [=](int layer) { return layer >= first; });
  }
  return config;
}

}  // namespace

DecoderConfig read_qwen2(Loader& loader, Settings& settings) {
  DecoderConfig config = read_qwen(loader, settings, {});
  if (!loader.is_gguf()) {
    config.attention.input_bias = true;
    config.attention.output_bias = false;
  }
  return config;
}

DecoderConfig read_qwen3(Loader& loader, Settings& settings) {
  DecoderConfig config = read_qwen(loader, settings, {.head_dim = 128});
  config.attention.head_norms = true;
  return config;
}

DecoderConfig read_qwen3_moe(Loader& loader, Settings& settings) {
  DecoderConfig config = read_qwen(loader, settings, {.kv_heads = 4}, 0);
  config.attention.head_norms = true;
  if (loader.is_gguf()) {
    // Ollama's converter leaves the width out.
    const char* width = "expert_feed_forward_length";
    read_experts(loader, settings, config,
                 settings.has(width)
                     ? settings.size(width)
                     : loader.rows_of({"blk.0.ffn_gate_exps.weight", {}}, Settings::kMaxSize));
    settings.only("expert_shared_feed_forward_length", 0.0);
    return config;
  }
  read_experts(loader, settings, config, settings.size("moe_intermediate_size"));
  read_sparse_layers(settings, config, /*renormalize=*/false);
  return config;
}

}  // namespace qmill::models
