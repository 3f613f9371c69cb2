#include "models/load/adapter.h"

#include <algorithm>
#include <cmath>

#include "base/float16.h"
#include "io/printable.h"
#include "models/load/settings.h"
#include "models/load/text_model.h"

namespace qmill::models {
namespace {

/// How PEFT starts the name of each tensor.
constexpr std::string_view kRoot = "base_model.model.";
/// How it ends the name of the first matrix of a pair.
constexpr std::string_view kEnd = ".lora_A.weight";

Name first_of(const Name& module) {
  return {module.gguf + ".weight.lora_a", concat(kRoot, module.hf, kEnd)};
}

Name second_of(const Name& module) {
  return {module.gguf + ".weight.lora_b", concat(kRoot, module.hf, ".lora_B.weight")};
}

/// Converting an adapter rearranges its rows as it does a model's, so it fits only such a model.
void check_gguf_settings(const io::Checkpoint& adapter, const io::Checkpoint& model) {
  Settings settings(adapter.metadata, "");
  const std::string type = adapter.metadata.text("general.type", "model");
  settings.expect(type == "adapter", "general.type", io::printable(type), "must be adapter");
  settings.choice("adapter.type", "absent", {"lora"});
  settings.within("adapter.alora").refuse_unread();
  require<FileError>(model.container == io::Container::kGguf, adapter.name,
                     " is an adapter for a GGUF model: with a folder, give the PEFT adapter");
  const std::string own = adapter.metadata.text("general.architecture");
  const std::string wanted = model.metadata.text("general.architecture");
  settings.expect(own == wanted, "general.architecture", io::printable(own),
                  "the model's is " + io::printable(wanted));
}

void check_peft_settings(const io::Metadata& metadata) {
  Settings settings(metadata, "");
  settings.choice("peft_type", "LORA", {"LORA"});
  settings.only("use_dora", false);
  settings.only("use_qalora", false);
  for (const char* name : {"layer_replication", "alora_invocation_tokens", "use_bdlora",
                           "arrow_config", "kasa_config"}) {
    settings.expect(!settings.has(name) && !settings.within(name).unread(), name, "set");
  }
  // The other ways to start training also change the model's own weights.
  const auto start = metadata.entries().find("init_lora_weights");
  if (start != metadata.entries().end() && !std::holds_alternative<bool>(start->second)) {
    settings.choice(start->first, "", {"gaussian", "eva", "orthogonal"});
  }
}

/// Refuses the variants of LoRA that compute something else.
io::Checkpoint open_plain_lora(const std::filesystem::path& path, const io::Checkpoint& model) {
  io::Checkpoint checkpoint = io::open_adapter(path);
  checkpoint.container == io::Container::kGguf ? check_gguf_settings(checkpoint, model)
                                               : check_peft_settings(checkpoint.metadata);
  return checkpoint;
}

}  // namespace

Adapter::Adapter(Context& ctx, const std::filesystem::path& path, const io::Checkpoint& model)
    : checkpoint_(open_plain_lora(path, model)),
      tensors_(ctx, checkpoint_),
      rank_(checkpoint_.metadata, "r", "rank_pattern"),
      alpha_(checkpoint_.metadata, "lora_alpha", "alpha_pattern") {
  keep_text_tensors(tensors_, kRoot);
  require<FileError>(!tensors_.unused().empty(), checkpoint_.name,
                     " holds no tensors for a language model");
}

bool Adapter::covers(const Name& module) const {
  return tensors_.find(first_of(module)) != nullptr;
}

std::pair<int64_t, double> Adapter::rank_and_scale(const Name& a) const {
  if (is_gguf()) {
    const int rank = tensors_.rows_of(a, Settings::kMaxSize);
    const double alpha = checkpoint_.metadata.number("adapter.lora.alpha", 0);
    return {rank, alpha == 0 ? 1 : alpha / rank};
  }
  // Patterns speak of the module's name in the model that was trained, which may have had towers.
  const std::string& stored = tensors_.find(a)->name;
  const std::string trained =
      stored.substr(kRoot.size(), stored.size() - kRoot.size() - kEnd.size());
  const double rank = rank_.of(trained);
  require<FileError>(rank >= 1 && rank <= Settings::kMaxSize, checkpoint_.name, ": ", trained,
                     " has the impossible rank ", rank);
  const bool stabilized = checkpoint_.metadata.flag("use_rslora", false);
  return {static_cast<int64_t>(rank), alpha_.of(trained) / (stabilized ? std::sqrt(rank) : rank)};
}

LowRank Adapter::take(const Name& module, int64_t rows, int64_t cols) {
  if (!covers(module)) return {};
  const auto [rank, scale] = rank_and_scale(first_of(module));
  LowRank term{rank, tensors_.floats(first_of(module), {rank, cols}),
               tensors_.floats(second_of(module), {rows, rank})};
  for (float& value : term.b) value *= static_cast<float>(scale);
  const auto fits = [](float value) { return std::isfinite(Half::from_float(value).to_float()); };
  require<FileError>(std::ranges::all_of(term.a, fits) && std::ranges::all_of(term.b, fits),
                     checkpoint_.name, ": the matrices of ", module.hf, " are not finite in fp16");
  return term;
}

void Adapter::finish() const {
  tensors_.require_all_used(
      "which qmill cannot apply: it takes LoRA pairs for the projections of this model's layers, "
      "apart from experts and routers");
}

}  // namespace qmill::models
