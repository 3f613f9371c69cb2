#include "models/families/families.h"

#include <string>
#include <string_view>

#include "base/require.h"
#include "io/printable.h"

namespace qmill::models {
namespace {

struct Family {
  std::string_view gguf;  ///< Empty if GGUF has no name of its own for it.
  std::string_view hf;    ///< Likewise for transformers.
  ReadFamily* read;
  BuildFamily* build;
};

constexpr Family kFamilies[] = {
    {"llama", "llama", read_llama, build_llama},
    {{}, "mistral", read_mistral, build_llama},
    {{}, "ministral", read_mistral, build_llama},
    {"mistral3", "mistral3", read_mistral_3, build_llama},
    {{}, "ministral3", read_ministral_3, build_llama},
    {{}, "mixtral", read_mixtral, build_llama},
    {"qwen2", "qwen2", read_qwen2, build_llama},
    {"qwen3", "qwen3", read_qwen3, build_llama},
    {"qwen3moe", "qwen3_moe", read_qwen3_moe, build_llama},
    {"qwen3next", "qwen3_next", read_qwen3_next, build_qwen3_next},
    {"qwen35", "qwen3_5", read_qwen3_5, build_qwen3_next},
    {{}, "qwen3_5_text", read_qwen3_5, build_qwen3_next},
    {"qwen35moe", "qwen3_5_moe", read_qwen3_5_moe, build_qwen3_next},
    {{}, "qwen3_5_moe_text", read_qwen3_5_moe, build_qwen3_next},
    {"gemma2", "gemma2", read_gemma2, build_gemma},
    {"gemma3", "gemma3", read_gemma3, build_gemma},
    {{}, "gemma3_text", read_gemma3, build_gemma},
    {"gemma4", "gemma4", read_gemma4, build_gemma4},
    {{}, "gemma4_text", read_gemma4, build_gemma4},
    {{}, "gemma4_unified", read_gemma4_unified, build_gemma4},
    {{}, "gemma4_unified_text", read_gemma4_unified, build_gemma4},
    {{}, "recurrent_gemma", read_recurrent_gemma, build_recurrent_gemma},
    {"granite", "granite", read_granite, build_granite},
    {{}, "granitemoehybrid", read_granite_4, build_granite},
    {"gpt-oss", "gpt_oss", read_gpt_oss, build_gpt_oss},
    {"gptoss", {}, read_gpt_oss, build_gpt_oss},  // Ollama's name.
};

const Family& family_of(const Loader& loader) {
  const std::string name = architecture_of(loader.checkpoint());
  std::string known;
  for (const Family& family : kFamilies) {
    const std::string_view spelling = loader.is_gguf() ? family.gguf : family.hf;
    if (spelling.empty()) continue;
    if (spelling == name) return family;
    known += concat(known.empty() ? "" : ", ", spelling);
  }
  fail<FileError>(loader.checkpoint().name, " has the architecture \"", io::printable(name),
                  "\", which qmill does not implement (it has: ", known, ")");
}

}  // namespace

std::string architecture_of(const io::Checkpoint& checkpoint) {
  const bool gguf = checkpoint.container == io::Container::kGguf;
  return checkpoint.metadata.text(gguf ? "general.architecture" : "model_type");
}

DecoderConfig read_decoder_config(Loader& loader) {
  const std::string name = architecture_of(loader.checkpoint());
  Settings settings(loader.checkpoint().metadata, loader.is_gguf() ? name + "." : "");
  DecoderConfig config = family_of(loader).read(loader, settings);
  if (loader.is_gguf()) {
    // Unlike a config.json, a GGUF file keeps nothing here but what shapes the computation.
    settings.refuse_unread();
    // These say that the weights, of any architecture, are stored rotated.
    Settings(loader.checkpoint().metadata, "prism.hadamard.").refuse_unread();
  }
  return config;
}

Decoder load_decoder(Loader& loader) {
  Decoder decoder = family_of(loader).build(loader, read_decoder_config(loader));
  loader.finish();
  return decoder;
}

}  // namespace qmill::models
