// Llama, Mistral and Mixtral. GGUF calls all three "llama".
#include "models/architectures.h"

namespace qmill::models {
namespace {

DecoderConfig read_mistral(const Loader& loader, Settings& settings, HfDefaults defaults,
                           int default_window) {
  defaults.kv_heads = 8;
  defaults.context = 131072;
  DecoderConfig config = read_config(loader, settings, defaults);
  set_windows(settings, config, settings.count("sliding_window", default_window),
              [](int) { return true; });
  return config;
}

}  // namespace

std::unique_ptr<Network> load_llama(Loader& loader, Settings& settings) {
  DecoderConfig config = read_config(loader, settings, {});
  if (!loader.is_gguf()) {
    config.feed_forward_bias = settings.flag("mlp_bias", false);
    return load_transformer(loader, config);
  }
  // Converting reorders the rows of Q and K so that a pair's channels are neighbours.
  config.attention.pairing = RopePairing::kAdjacent;
  if (settings.count("expert_count") > 0) {
    read_experts(loader, settings, config, config.feed_forward);
  } else {
    settings.only("expert_used_count", 0.0);
  }
  return load_transformer(loader, config);
}

std::unique_ptr<Network> load_mistral(Loader& loader, Settings& settings) {
  return load_transformer(loader, read_mistral(loader, settings, {}, 4096));
}

std::unique_ptr<Network> load_mixtral(Loader& loader, Settings& settings) {
  DecoderConfig config = read_mistral(loader, settings, {.norm_eps = 1e-5, .rope_base = 1e6}, 0);
  read_experts(loader, settings, config, config.feed_forward);
  config.experts.numbered_names = true;
  return load_transformer(loader, config);
}

}  // namespace qmill::models
