#include "models/network.h"

#include <string>
#include <string_view>

#include "base/require.h"
#include "io/printable.h"
#include "models/architectures.h"

namespace qmill::models {
namespace {

struct Entry {
  std::string_view gguf;  ///< Empty if GGUF has no name of its own for it.
  std::string_view hf;
  Architecture* load;
};

constexpr Entry kArchitectures[] = {
    {"llama", "llama", load_llama},    {{}, "mistral", load_mistral},
    {{}, "mixtral", load_mixtral},     {"qwen2", "qwen2", load_qwen2},
    {"qwen3", "qwen3", load_qwen3},    {"qwen3moe", "qwen3_moe", load_qwen3_moe},
    {"gemma2", "gemma2", load_gemma2}, {"gemma3", "gemma3", load_gemma3},
    {{}, "gemma3_text", load_gemma3},  {{}, "recurrent_gemma", load_recurrent_gemma},
};

Architecture* find_architecture(const Loader& loader, const std::string& name) {
  std::string known;
  for (const Entry& entry : kArchitectures) {
    const std::string_view spelling = loader.is_gguf() ? entry.gguf : entry.hf;
    if (spelling.empty()) continue;
    if (spelling == name) return entry.load;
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

std::unique_ptr<Network> load_network(Loader& loader) {
  const std::string name = architecture_of(loader.checkpoint());
  Architecture* load = find_architecture(loader, name);
  Settings settings(loader.checkpoint().metadata, loader.is_gguf() ? name + "." : "");
  std::unique_ptr<Network> network = load(loader, settings);
  if (loader.is_gguf()) {
    // Unlike a config.json, a GGUF file keeps nothing here but what shapes the computation.
    settings.refuse_unread();
    // These say that the weights, of any architecture, are stored rotated.
    Settings(loader.checkpoint().metadata, "prism.hadamard.").refuse_unread();
  }
  loader.finish();
  return network;
}

}  // namespace qmill::models
