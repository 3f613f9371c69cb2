#include "models/load/text_model.h"

#include <algorithm>
#include <set>
#include <string>

namespace qmill::models {
namespace {

/// How GGUF's names start for a vision tower, an audio tower, and the projectors after them.
/// Ollama's converter also keeps the draft layer apart.
constexpr std::string_view kGgufTowers[] = {"v.", "a.", "mm.", "mtp."};

/// Modules of a folder, at any depth.
constexpr std::string_view kUnusedModules[] = {
    ".vision_tower.", ".vision_model.",          ".visual.",
    ".audio_tower.",  ".multi_modal_projector.", ".mm_projector.",
    ".embed_vision.", ".vision_embedder.",       ".embed_audio.",
    ".mtp.",         // The layer that drafts the token after the next.
    ".v_head.",      // The value head of reinforcement learning.
    ".rotary_emb.",  // Tables that old versions of transformers saved, and later ones derive.
};

}  // namespace

void keep_text_tensors(TensorSet& tensors, std::string_view root) {
  if (tensors.is_gguf()) {
    return tensors.skip_if([](const io::StoredTensor& tensor) {
      return std::ranges::any_of(kGgufTowers,
                                 [&](auto start) { return tensor.name.starts_with(start); });
    });
  }
  tensors.skip_if([](const io::StoredTensor& tensor) {
    const std::string path = "." + tensor.name;
    return std::ranges::any_of(kUnusedModules,
                               [&](auto module) { return path.find(module) != path.npos; });
  });
  const auto rename = [&](std::string_view from, std::string_view to) {
    tensors.rename_all(concat(root, from), concat(root, to));
  };
  rename("language_model.", "");
  rename("model.language_model.", "model.");
  // A model that was saved without its head has no "model." in its names.
  for (const char* module : {"embed_tokens", "per_layer_", "layers.", "norm.", "final_norm."}) {
    rename(module, concat("model.", module));
  }
}

void keep_text_settings(Settings& settings) {
  for (const char* part :
       {"vision.", "vision_", "image_", "audio.", "mm.", "mm_", "spatial_merge_"})
    settings.ignore_all(part);
  // These give the positions of an image's patches. For text, the rotation is the plain one.
  for (const char* name : {"rope.dimension_sections", "rope.mrope_section", "mrope_sections",
                           "rope.mrope_interleaved"}) {
    settings.ignore(name);
  }
}

void skip_draft_layers(TensorSet& tensors, Settings& settings, DecoderConfig& config) {
  const size_t drafts = settings.count("nextn_predict_layers");
  settings.expect(drafts < config.layers.size(), "nextn_predict_layers", drafts,
                  "must be less than block_count");
  std::set<std::string, std::less<>> prefixes;
  for (; prefixes.size() < drafts; config.layers.pop_back()) {
    prefixes.insert(layer_prefix(config.layers.size() - 1).gguf);
  }
  tensors.skip_if([&](const io::StoredTensor& tensor) {
    const std::string_view name = tensor.name;
    return prefixes.contains(name.substr(0, name.find('.', name.find('.') + 1) + 1));
  });
}

void split_fused_qkv(TensorSet& tensors, const DecoderConfig& config) {
  for (size_t layer = 0; layer < config.layers.size(); ++layer) {
    if (config.layers[layer].recurrent) continue;  // There the name means the recurrence's inputs.
    const AttentionConfig attention = config.attention.of(config.layers[layer]);
    const int64_t query = attention.query_rows(), kv = attention.kv_width();
    const auto split = [&](const char* suffix, std::initializer_list<int64_t> shape) {
      const auto name = [&](const char* module) { return layer_prefix(layer) + module + suffix; };
      if (!tensors.find(name("attn_qkv"))) return;
      tensors.split(name("attn_qkv"), shape,
                    {{name("attn_q"), query}, {name("attn_k"), kv}, {name("attn_v"), kv}});
    };
    split(".weight", {query + 2 * kv, config.hidden});
    split(".bias", {query + 2 * kv});
    const Name at = layer_prefix(layer);
    tensors.split_rest(at + "attn_qkv",
                       {{at + "attn_q", query}, {at + "attn_k", kv}, {at + "attn_v", kv}});
  }
}

}  // namespace qmill::models
