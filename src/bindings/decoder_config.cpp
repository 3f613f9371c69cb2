// What qmill makes of a checkpoint's settings, for a model that Python builds itself.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "bindings/checkpoint.h"
#include "models/families/families.h"

namespace qmill::bindings {
namespace {

using nlohmann::json;

template <class T>
json or_null(const std::optional<T>& value) {
  return value ? json(*value) : json();
}

/// With the keys of transformers' `rope_parameters`. These are the scalings that GGUF can state.
json describe(const RopeConfig& rope, int head_dim) {
  json result = {{"rope_type", "default"}, {"rope_theta", rope.base}};
  if (rope.width != head_dim) result["partial_rotary_factor"] = 1.0 * rope.width / head_dim;
  if (rope.amplitude) result["attention_factor"] = *rope.amplitude;
  if (const auto* linear = std::get_if<LinearRopeScaling>(&rope.scaling)) {
    result.update({{"rope_type", "linear"}, {"factor", linear->factor}});
  } else if (const auto* yarn = std::get_if<YarnRopeScaling>(&rope.scaling)) {
    result.update({{"rope_type", "yarn"},
                   {"factor", yarn->factor},
                   {"original_max_position_embeddings", yarn->original_context},
                   {"beta_fast", yarn->beta_fast},
                   {"beta_slow", yarn->beta_slow},
                   {"truncate", yarn->truncate}});
    if (yarn->mscale_all_dim != 0) {
      result.update({{"mscale", yarn->mscale}, {"mscale_all_dim", yarn->mscale_all_dim}});
    }
  }
  return result;
}

/// The fields of Python's `LayerSizes`, for each layer.
json describe_sizes(const models::DecoderConfig& config) {
  json layers = json::array();
  for (const models::LayerConfig& layer : config.layers) {
    const models::AttentionConfig attention = config.attention.of(layer);
    layers.push_back({{"kv_heads", attention.kv_heads},
                      {"head_dim", attention.head_dim},
                      {"kv_projections", kv_members(layer.projections)},
                      {"feed_forward", config.feed_forward_of(layer)}});
  }
  return layers;
}

/// The fields of Python's `DecoderConfig`.
json describe(const models::DecoderConfig& config) {
  const models::AttentionConfig& attention = config.attention;
  std::vector<int> windows;
  std::vector<bool> recurrent;
  for (const models::LayerConfig& layer : config.layers) {
    windows.push_back(layer.window);
    recurrent.push_back(layer.recurrent);
  }
  const Swiglu& swiglu = config.experts.swiglu;
  const auto sliding = std::ranges::max_element(config.layers, {}, &models::LayerConfig::window);
  return {{"windows", windows},
          {"recurrent", recurrent},
          {"sizes", describe_sizes(config)},
          {"layer_input", config.layer_input},
          {"suppressed_ids", config.suppressed_ids},
          {"hidden", config.hidden},
          {"vocab", config.vocab},
          {"context", config.context},
          {"heads", attention.heads},
          {"kv_heads", attention.kv_heads},
          {"head_dim", attention.head_dim},
          {"rope", describe(attention.rope, attention.head_dim)},
          {"window_rope", describe(attention.window_rope.value_or(attention.rope),
                                   attention.of(*sliding).head_dim)},
          {"attention_scale", or_null(attention.scale)},
          {"attention_cap", attention.soft_cap},
          {"attention_bias", attention.input_bias},
          {"query_beta", attention.query_beta},
          {"query_interval", attention.query_interval},
          {"delta_key_heads", config.delta.key_heads},
          {"delta_value_heads", config.delta.value_heads},
          {"delta_key_dim", config.delta.key_dim},
          {"delta_value_dim", config.delta.value_dim},
          {"delta_tiled", config.delta.tiled},
          {"conv_width", config.conv_width},
          {"feed_forward", config.feed_forward},
          {"feed_forward_bias", config.feed_forward_bias},
          {"experts", config.experts.count},
          {"experts_used", config.experts.used},
          {"expert_width", config.experts.width},
          {"shared_expert_width", config.experts.shared_width},
          {"swiglu", swiglu == Swiglu{} ? json::object()
                                        : json{{"swiglu_alpha", swiglu.alpha},
                                               {"swiglu_beta", swiglu.beta},
                                               {"swiglu_limit", swiglu.limit}}},
          {"renormalize", config.experts.renormalize},
          {"norm_eps", config.norm_eps},
          {"logit_cap", config.logit_cap}};
}

/// The settings as JSON, then the metadata and the language model's tensors.
ffi::Array<ffi::Any> read_decoder(const ffi::Bytes& path) {
  const auto checkpoint = std::make_shared<io::Checkpoint>(io::open_checkpoint(std::string(path)));
  require(checkpoint->container == io::Container::kGguf, checkpoint->name, " is not a GGUF file");
  Context ctx(Device::cpu(), 1);
  models::Loader loader(ctx, *checkpoint, {}, models::Arena(Device::cpu()));
  const models::DecoderConfig config = models::read_decoder_config(loader);
  ffi::Array<ffi::Any> tensors;
  for (const auto& [name, tensor] : loader.unused()) {
    tensors.push_back(export_tensor(checkpoint, name, *tensor));
  }
  return {ffi::String(describe(config).dump()), ffi::String(io::to_json(checkpoint->metadata)),
          tensors};
}

}  // namespace

QMILL_EXPORT(read_decoder, read_decoder);

}  // namespace qmill::bindings
