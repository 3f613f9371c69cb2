#include "models/load/rope_settings.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace qmill::models {
namespace {

void multiply_amplitude(RopeConfig& rope, double factor) {
  if (factor != 1) rope.amplitude = rope_amplitude(rope) * factor;
}

/// The shorter spellings are Ollama's.
void read_gguf_yarn(Settings& settings, RopeConfig& rope, double factor, int original_context) {
  const auto number = [&](const char* name, const char* shorter, double fallback) {
    const std::string own = concat("rope.scaling.", name), other = concat("rope.scaling.", shorter);
    return settings.positive(settings.spelling({own, other}), fallback);
  };
  const std::string all_dim =
      settings.spelling({"rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim"});
  rope.scaling = YarnRopeScaling{factor,
                                 original_context,
                                 number("yarn_beta_fast", "beta_fast", 32),
                                 number("yarn_beta_slow", "beta_slow", 1),
                                 settings.flag("rope.scaling.yarn_truncate", true),
                                 settings.number("rope.scaling.mscale", 1),
                                 settings.number(all_dim, 0)};
  settings.only(
      settings.spelling({"rope.scaling.yarn_ext_factor", "rope.scaling.extrapolation_factor"}),
      1.0);
  // llama.cpp's converter writes this key for `attn_factor`, which multiplies the amplitude, and
  // for `attention_factor`, which replaces it. A value that repeats the amplitude is the second,
  // and one that cancels it is the first.
  const char* const key = "rope.scaling.yarn_attn_factor";
  const double stated = settings.positive(key, 1), implied = rope_amplitude(rope);
  const auto is_about = [&](double value) { return std::abs(stated / value - 1) <= 1e-3; };
  if (is_about(implied)) return;
  if (!is_about(1) && !is_about(1 / implied) && implied != 1) {
    settings.doubt(key, stated,
                   "is taken to multiply YaRN's amplitude. If the model's config.json calls it "
                   "attention_factor, which replaces the amplitude, load that folder instead");
  }
  multiply_amplitude(rope, stated);
}

void read_hf_yarn(Settings& settings, RopeConfig& rope, int context, int original_context) {
  settings.nullable({"beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor"});
  rope.scaling =
      YarnRopeScaling{settings.is_null("factor") ? static_cast<double>(context) / original_context
                                                 : settings.positive("factor"),
                      original_context,
                      settings.positive("beta_fast", 32),
                      settings.positive("beta_slow", 1),
                      settings.flag("truncate", true),
                      settings.number("mscale", 0),
                      settings.number("mscale_all_dim", 0)};
  // `attn_factor` is the name in YaRN's own code and in vLLM, where it multiplies.
  multiply_amplitude(rope, settings.positive("attn_factor", 1));
  if (settings.has("attention_factor")) rope.amplitude = settings.positive("attention_factor");
  settings.only("extrapolation_factor", 1.0);
  settings.ignore("finetuned");
}

/// A model that was cut out of one for images still divides its pairs among three positions
/// (mRoPE). Text gives all three the same value, so the rotation is the plain one.
void ignore_sections(Settings& settings, const RopeConfig& rope) {
  const std::vector<int64_t> sections = settings.integers("mrope_section");
  const bool whole = std::accumulate(sections.begin(), sections.end(), 0.0) == 0.5 * rope.width;
  settings.expect(sections.empty() || whole, "mrope_section", "set", "must add up to the pairs");
  settings.ignore("mrope_interleaved");
}

/// What the settings around a RoPE's own object say.
struct Outer {
  double base;
  double rotated_share = 1;
  std::optional<int> original_context{};  ///< It wins over the object's own, as in transformers.
  bool scales_queries = false;
};

RopeConfig read_object(Settings settings, const DecoderConfig& config, const Outer& outer) {
  settings.nullable({"partial_rotary_factor"});
  const double share = settings.number("partial_rotary_factor", outer.rotated_share);
  settings.expect(share <= 1, "partial_rotary_factor", share, "must be at most 1");
  RopeConfig rope{.width = static_cast<int>(config.attention.head_dim * share),
                  .base = settings.positive("rope_theta", outer.base)};
  const std::string type =
      settings.choice(settings.spelling({"rope_type", "type"}), "default",
                      {"default", "linear", "dynamic", "llama3", "yarn", "proportional"});
  if (type == "proportional") {
    rope = proportional_rope(config.attention.head_dim, rope.base, share);
    rope.scaling = LinearRopeScaling{settings.positive("factor", 1)};
  }
  const int own_context = settings.size("original_max_position_embeddings", config.context);
  const int original_context = outer.original_context.value_or(own_context);
  if (type == "linear") rope.scaling = LinearRopeScaling{settings.positive("factor")};
  if (type == "dynamic")
    rope.scaling = DynamicRopeScaling{settings.positive("factor"), config.context};
  if (type == "llama3") {
    rope.scaling =
        Llama3RopeScaling{settings.positive("factor"), settings.number("low_freq_factor"),
                          settings.number("high_freq_factor"), original_context};
  }
  if (type == "yarn") read_hf_yarn(settings, rope, config.context, original_context);
  if (type == "default") settings.only("factor", 1.0);
  ignore_sections(settings, rope);
  if (outer.scales_queries) {
    settings.ignore("llama_4_scaling_beta");
    settings.ignore("max_position_embeddings");
  }
  settings.refuse_unread();
  return rope;
}

/// The setting `name`, unless `object` has a base of its own that overrides it.
double outer_base(Settings& settings, const char* name, const Settings& object, double fallback) {
  return object.has("rope_theta") ? fallback : settings.positive(name, fallback);
}

}  // namespace

RopeConfig proportional_rope(int head_dim, double base, double share) {
  constexpr float kStill = 1e30F;  // The divisor with which GGUF files say the same.
  RopeConfig rope{.width = head_dim, .base = base};
  rope.pair_factors.assign(static_cast<size_t>(share * head_dim / 2), 1);
  rope.pair_factors.resize(head_dim / 2, kStill);
  return rope;
}

RopeConfig read_gguf_rope(Settings& settings, const DecoderConfig& config,
                          const GgufDefaults& defaults) {
  const int head_dim = config.attention.head_dim;
  RopeConfig rope{
      .width = head_dim,
      .base = settings.positive(settings.spelling({"rope.freq_base", "rope.global.freq_base"}),
                                defaults.rope_base)};
  // Ollama's converter, which alone writes this key, derives the width from the wrong head size.
  if (settings.has("attention.head_dim")) {
    settings.ignore("rope.dimension_count");
  } else {
    rope.width = settings.size("rope.dimension_count", head_dim, head_dim);
  }
  // For no scaling, Ollama's converter writes "default" or nothing, and zeros for YaRN's betas.
  const std::string type = settings.choice("rope.scaling.type", defaults.rope_scaling,
                                           {"none", "default", "", "linear", "yarn"});
  for (const char* start : {"rope.scaling.beta_", "rope.scaling.yarn_beta_"})
    settings.ignore_all(start);
  const double factor =
      settings.number(settings.spelling({"rope.scaling.factor", "rope.scale_linear"}), 0);
  const int original_context = settings.count("rope.scaling.original_context_length");
  if (type == "linear" && factor != 0) rope.scaling = LinearRopeScaling{factor};
  if (type == "yarn") {
    read_gguf_yarn(settings, rope, factor == 0 ? 1 : factor,
                   original_context == 0 ? config.context : original_context);
  }
  multiply_amplitude(rope, settings.positive("rope.scaling.attn_factor", 1));
  settings.ignore("rope.scaling.finetuned");
  return rope;
}

RopeConfig read_hf_rope(Settings& settings, const DecoderConfig& config,
                        const HfDefaults& defaults) {
  // A model with two RoPEs nests them, and older versions of transformers wrote `rope_scaling`.
  const char* nested = "rope_parameters.full_attention";
  Settings newer = settings.within(settings.within(nested).unread() ? nested : "rope_parameters");
  const Settings older = settings.within("rope_scaling");
  const Settings& object = older.unread() ? older : newer;

  if (defaults.rotated_share == 1) settings.nullable({"partial_rotary_factor"});
  Outer outer{outer_base(settings, "rope_theta", object, defaults.rope_base),
              settings.number("partial_rotary_factor", defaults.rotated_share)};
  if (const char* name = "original_max_position_embeddings";
      !defaults.several_ropes && settings.has(name)) {
    outer.original_context = settings.size(name);
  }
  outer.scales_queries = defaults.scales_queries;
  RopeConfig rope = read_object(object, config, outer);

  const double stated_base = newer.number("rope_theta", rope.base);
  newer.expect(stated_base == rope.base, "rope_theta", stated_base,
               "rope_scaling overrides that: move its settings into rope_parameters");
  // Only an architecture that rotates part of a head by default heeds that setting.
  settings.expect(defaults.rotated_share < 1 || rope.width == config.attention.head_dim,
                  "partial_rotary_factor", "not 1");
  settings.only("rope_interleaved", false);
  return rope;
}

RopeConfig read_hf_window_rope(Settings& settings, const DecoderConfig& config, double base) {
  const Settings object = settings.within("rope_parameters.sliding_attention");
  RopeConfig rope =
      read_object(object, config, {outer_base(settings, "rope_local_base_freq", object, base)});
  object.expect(!std::holds_alternative<DynamicRopeScaling>(rope.scaling), "rope_type", "dynamic");
  object.expect(rope.width == config.attention.head_dim, "partial_rotary_factor", "not 1");
  return rope;
}

}  // namespace qmill::models
