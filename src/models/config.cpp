#include "models/config.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <string_view>
#include <utility>

#include "args/self_attention.h"
#include "base/require.h"
#include "io/printable.h"

namespace qmill::models {
namespace {

constexpr int64_t kMaxSize = 1 << 24;

/// Reads the settings under a prefix, checks their ranges, and remembers which were asked for.
class Settings {
 public:
  Settings(const io::Metadata& metadata, std::string prefix)
      : metadata_(metadata), prefix_(std::move(prefix)) {}

  int size(std::string_view name, std::optional<int64_t> fallback = {}, int64_t most = kMaxSize) {
    const int64_t value = metadata_.integer(key(name), fallback);
    expect(value >= 1 && value <= most, name, value, concat("must be from 1 to ", most));
    return static_cast<int>(value);
  }

  double number(std::string_view name, std::optional<double> fallback = {}) {
    const double value = metadata_.number(key(name), fallback);
    expect(std::isfinite(value) && value >= 0, name, value, "must be finite and not negative");
    return value;
  }

  /// One of `implemented`.
  std::string choice(std::string_view name, const std::string& fallback,
                     std::initializer_list<std::string_view> implemented) {
    const std::string value = metadata_.text(key(name), fallback);
    expect(std::ranges::find(implemented, value) != implemented.end(), name, io::printable(value));
    return value;
  }

  /// For a setting of which only the default is implemented.
  void only(std::string_view name, bool implemented) {
    expect(metadata_.flag(key(name), implemented) == implemented, name,
           implemented ? "false" : "true");
  }
  void only(std::string_view name, double implemented) {
    const double value = metadata_.number(key(name), implemented);
    expect(value == implemented, name, value);
  }

  /// For a setting that does not affect the output.
  void ignore(std::string_view name) { key(name); }

  /// A setting under the prefix that nothing has asked for.
  std::optional<std::string> unread() const {
    for (const auto& [full_name, value] : metadata_.entries()) {
      if (full_name.starts_with(prefix_) && !asked_.contains(full_name)) return full_name;
    }
    return std::nullopt;
  }

  void refuse_unread() const {
    if (const auto name = unread()) {
      fail<FileError>(metadata_.source(), " has the setting ", io::printable(*name),
                      ", which qmill does not implement");
    }
  }

 private:
  const std::string& key(std::string_view name) {
    return *asked_.insert(prefix_ + std::string(name)).first;
  }

  template <class T>
  void expect(bool condition, std::string_view name, const T& value,
              std::string_view rule = "qmill does not implement that") const {
    require<FileError>(condition, metadata_.source(), ": ", prefix_, name, " is ", value, ", and ",
                       rule);
  }

  const io::Metadata& metadata_;
  std::string prefix_;
  std::set<std::string> asked_;
};

/// GGUF files need not state their vocabulary's size.
std::optional<int64_t> embedding_rows(const io::Checkpoint& checkpoint) {
  for (const io::StoredTensor& tensor : checkpoint.tensors) {
    if (tensor.name == "token_embd.weight" && !tensor.shape.empty()) return tensor.shape[0];
  }
  return std::nullopt;
}

RopeConfig read_gguf_rope(Settings& settings, int head_dim) {
  RopeConfig rope{.width = settings.size("rope.dimension_count", head_dim, head_dim),
                  .base = settings.number("rope.freq_base", 10000)};
  const bool scaled = settings.choice("rope.scaling.type", "linear", {"none", "linear"}) != "none";
  const double factor =
      settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 0));
  if (scaled && factor != 0) rope.scaling = LinearRopeScaling{factor};
  settings.ignore("rope.scaling.original_context_length");
  settings.ignore("rope.scaling.finetuned");
  return rope;
}

DecoderConfig read_gguf_config(const io::Checkpoint& checkpoint) {
  Settings settings(checkpoint.metadata, architecture_of(checkpoint) + ".");
  DecoderConfig config;
  config.layers = settings.size("block_count");
  config.hidden = settings.size("embedding_length");
  config.feed_forward = settings.size("feed_forward_length");
  config.heads = settings.size("attention.head_count");
  config.kv_heads = settings.size("attention.head_count_kv", config.heads);
  config.head_dim =
      settings.size("attention.key_length", config.hidden / config.heads, kMaxHeadDim);
  config.vocab = settings.size("vocab_size", embedding_rows(checkpoint));
  config.context = settings.size("context_length");
  config.norm_eps = static_cast<float>(settings.number("attention.layer_norm_rms_epsilon"));
  config.rope = read_gguf_rope(settings, config.head_dim);
  config.tied_head = true;
  settings.only("attention.value_length", static_cast<double>(config.head_dim));
  settings.only("attention.causal", true);
  settings.only("expert_count", 0.0);
  settings.only("expert_used_count", 0.0);
  settings.ignore("tensor_data_layout");
  // Unlike a config.json, a GGUF file keeps nothing here but what shapes the computation.
  settings.refuse_unread();
  return config;
}

RopeConfig read_hf_rope(const io::Metadata& metadata, const DecoderConfig& config) {
  Settings outer(metadata, "");
  const bool has_old_name = Settings(metadata, "rope_scaling.").unread().has_value();
  Settings settings(metadata, has_old_name ? "rope_scaling." : "rope_parameters.");
  RopeConfig rope{.width = config.head_dim,
                  .base = settings.number("rope_theta", outer.number("rope_theta", 10000))};
  const std::initializer_list<std::string_view> types = {"default", "linear", "llama3"};
  const std::string type =
      settings.choice("rope_type", settings.choice("type", "default", types), types);
  if (type == "linear") rope.scaling = LinearRopeScaling{settings.number("factor")};
  if (type == "llama3") {
    rope.scaling =
        Llama3RopeScaling{settings.number("factor"), settings.number("low_freq_factor"),
                          settings.number("high_freq_factor"),
                          settings.size("original_max_position_embeddings", config.context)};
  }
  settings.ignore("original_max_position_embeddings");
  settings.only("partial_rotary_factor", 1.0);
  settings.refuse_unread();
  outer.only("partial_rotary_factor", 1.0);
  outer.only("rope_interleaved", false);
  return rope;
}

/// The defaults are those of transformers.
DecoderConfig read_hf_config(const io::Metadata& metadata) {
  require<FileError>(!Settings(metadata, "quantization_config.").unread(), metadata.source(),
                     " has a quantization_config, which qmill does not implement; use a GGUF file "
                     "or the unquantized model");
  Settings settings(metadata, "");
  DecoderConfig config;
  config.layers = settings.size("num_hidden_layers");
  config.hidden = settings.size("hidden_size");
  config.feed_forward = settings.size("intermediate_size");
  config.heads = settings.size("num_attention_heads");
  config.kv_heads = settings.size("num_key_value_heads", config.heads);
  config.head_dim = settings.size("head_dim", config.hidden / config.heads, kMaxHeadDim);
  config.vocab = settings.size("vocab_size");
  config.context = settings.size("max_position_embeddings", 2048);
  config.norm_eps = static_cast<float>(settings.number("rms_norm_eps", 1e-6));
  config.rope = read_hf_rope(metadata, config);
  config.tied_head = metadata.flag("tie_word_embeddings", false);
  settings.choice("hidden_act", "silu", {"silu", "swish"});
  settings.only("attention_bias", false);
  settings.only("mlp_bias", false);
  return config;
}

}  // namespace

std::string architecture_of(const io::Checkpoint& checkpoint) {
  const bool gguf = checkpoint.container == io::Container::kGguf;
  return checkpoint.metadata.text(gguf ? "general.architecture" : "model_type");
}

DecoderConfig read_decoder_config(const io::Checkpoint& checkpoint) {
  const DecoderConfig config = checkpoint.container == io::Container::kGguf
                                   ? read_gguf_config(checkpoint)
                                   : read_hf_config(checkpoint.metadata);
  require<FileError>(config.heads % config.kv_heads == 0, checkpoint.metadata.source(), ": its ",
                     config.kv_heads, " KV heads do not divide its ", config.heads, " heads");
  return config;
}

}  // namespace qmill::models
