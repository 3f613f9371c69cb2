// The settings that architectures have in common, and how each container states them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "models/load/loader.h"
#include "models/load/settings.h"
#include "qmill/matmul.h"
#include "qmill/rope.h"
#include "qmill/self_attention.h"

namespace qmill::models {

struct LayerConfig {
  int window = 0;          ///< The tokens that attention sees, its own included. 0 is all.
  bool experts = false;    ///< Whether the feed-forward is a mixture of experts.
  bool recurrent = false;  ///< Whether a recurrence takes the place of attention.
  /// What attention projects. With `kQ`, it reads the cache of the last layer that has a cache of
  /// its own and the same window.
  RowHeads projections = RowHeads::kQkv;
  // Each of these that is positive replaces the model's.
  int kv_heads = 0;
  int head_dim = 0;
  int feed_forward = 0;
};

struct AttentionConfig {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  RopeConfig rope{};
  std::optional<RopeConfig> window_rope{};  ///< Replaces `rope` in layers with a window.
  RopePairing pairing = RopePairing::kHalves;
  std::optional<float> scale{};
  float soft_cap = 0;
  bool head_norms = false;  ///< Of queries and keys.
  bool value_norm = false;  ///< It has no weights.
  bool input_bias = false;  ///< Of Q, K and V.
  bool output_bias = false;
  /// Whether the output is multiplied by the sigmoid of a gate, whose rows follow each head's in Q.
  bool output_gate = false;
  bool sinks = false;  ///< Whether each head has a learned score for a key whose value is zero.
  /// Queries at position p are multiplied by 1 + query_beta * ln(1 + floor(p / query_interval)).
  float query_beta = 0;
  int query_interval = 1;

  /// With the layer's own sizes.
  AttentionConfig of(const LayerConfig& layer) const;

  int64_t query_rows() const { return (output_gate ? 2 : 1) * query_width(); }
  int64_t query_width() const { return int64_t{heads} * head_dim; }
  int64_t kv_width() const { return int64_t{kv_heads} * head_dim; }
};

/// How a Hugging Face folder names and stores a mixture of experts.
enum class ExpertLayout : uint8_t {
  kUsual,
  kNumbered,    ///< Mixtral's modules w1, w2 and w3.
  kTransposed,  ///< gpt-oss's: see `transposed_experts`.
};

struct ExpertConfig {
  int count = 0;
  int used = 0;
  int width = 0;
  int shared_width = 0;  ///< Of an expert that every token uses, behind a sigmoid gate. 0 is none.
  bool renormalize = true;
  bool biases = false;  ///< Of the router and of each expert's products.
  /// Whether the router has weights of its own for the norm, and a scale for each expert.
  bool scaled_router = false;
  Swiglu swiglu{};
  ExpertLayout layout = ExpertLayout::kUsual;
};

/// The layers that mix tokens with the gated delta rule.
struct DeltaConfig {
  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;  ///< Of one head.
  int value_dim = 0;
  /// Whether the projections are two modules, each with its rows grouped by key head, and not four.
  bool fused = false;
  /// Whether value head h is stored as one of key head h % key_heads. transformers keeps the value
  /// heads of a key head together.
  bool tiled = false;

  int64_t key_width() const { return int64_t{key_heads} * key_dim; }
  int64_t value_width() const { return int64_t{value_heads} * value_dim; }
  /// Of queries, keys and values together.
  int64_t channels() const { return 2 * key_width() + value_width(); }
};

/// A decoder-only model. An architecture's file fills it in, and the blocks follow it.
struct DecoderConfig {
  std::vector<LayerConfig> layers{};
  int hidden = 0;
  int vocab = 0;
  int context = 0;
  AttentionConfig attention{};
  DeltaConfig delta{};
  int recurrent_width = 0;  ///< Of an RG-LRU.
  int conv_width = 0;       ///< Of the convolution before a recurrence.

  int feed_forward = 0;
  bool feed_forward_bias = false;
  Activation activation = Activation::kSilu;
  ExpertConfig experts{};

  int layer_input = 0;  ///< The width of the embedding that a token has for each layer, or 0.

  float norm_eps = 0;
  float norm_offset = 0;  ///< Added to each stored norm weight.

  float embedding_scale = 1;
  float block_scale = 1;  ///< Of what a block adds. The family folds it into the other settings.
  float logit_scale = 1;
  float logit_cap = 0;
  std::vector<int64_t> suppressed_ids{};  ///< Tokens that get the least logit.
  /// Whether the embedding stands in for an output head that the checkpoint lacks.
  bool tied_head = false;

  int feed_forward_of(const LayerConfig& layer) const {
    return layer.feed_forward > 0 ? layer.feed_forward : feed_forward;
  }
};

/// What transformers assumes for an architecture where its config.json is silent. A size without a
/// value here is required, or follows from the others.
struct HfDefaults {
  std::optional<int64_t> layers{};
  std::optional<int64_t> hidden{};
  std::optional<int64_t> feed_forward{};
  std::optional<int64_t> heads{};
  std::optional<int64_t> kv_heads{};
  std::optional<int64_t> head_dim{};
  std::optional<int64_t> vocab{};
  int64_t context = 2048;
  double norm_eps = 1e-6;
  double rope_base = 10000;
  double rotated_share = 1;
  bool several_ropes = false;   ///< Then no original context outside their settings counts.
  bool scales_queries = false;  ///< Then the family reads that among the RoPE's settings.
  bool attention_bias = false;
  bool tied_head = false;
  Activation activation = Activation::kSilu;
};

/// Likewise for a GGUF file.
struct GgufDefaults {
  std::optional<double> norm_eps{};
  double rope_base = 10000;
  const char* rope_scaling = "linear";  ///< The kind that a factor means if no kind is stated.
  /// Whether some layers may be recurrent. The family then calls `find_attention_tensors` itself.
  bool hybrid = false;
  /// Whether layers may differ in their sizes. The family then calls that function too.
  bool uneven = false;
};

/// Reads the common settings of either container, and leaves `loader` with the language model's
/// tensors under their usual names.
DecoderConfig read_config(Loader& loader, Settings& settings, const HfDefaults& defaults,
                          const GgufDefaults& gguf_defaults = {});

/// Checks the counts of heads, splits a GGUF file's fused Q, K and V, and finds whether attention
/// has biases.
void find_attention_tensors(Loader& loader, DecoderConfig& config);

/// Gives `window` to the layers that `layer_types` calls sliding or, without that list, to those
/// for which `slides` holds.
void set_windows(Settings& settings, DecoderConfig& config, int window,
                 const std::function<bool(int layer)>& slides);

/// As `set_windows`, by the setting `pattern`. That is a period, whose last layer has no window, or
/// in GGUF also a flag for each layer.
void read_window_pattern(Settings& settings, DecoderConfig& config, int window, const char* pattern,
                         int period);

/// Makes every layer a mixture of experts of `width`.
void read_experts(const Loader& loader, Settings& settings, DecoderConfig& config, int width);

/// Follows the settings with which a Qwen folder keeps some layers dense, and says whether to
/// renormalize the experts' weights. `renormalize` is the default.
void read_sparse_layers(Settings& settings, DecoderConfig& config, bool renormalize);

}  // namespace qmill::models
