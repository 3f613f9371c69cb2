#include "models/load/adapter.h"

#include <algorithm>
#include <cmath>

#include "base/float16.h"
#include "models/load/settings.h"
#include "models/load/text_model.h"

namespace qmill::models {
namespace {

/// How PEFT starts the name of each tensor.
constexpr std::string_view kRoot = "base_model.model.";
/// How it ends the name of the first matrix of a pair.
constexpr std::string_view kEnd = ".lora_A.weight";

/// Refuses the variants of LoRA that compute something else.
io::Checkpoint open_plain_lora(const std::filesystem::path& folder) {
  io::Checkpoint checkpoint = io::open_adapter(folder);
  const io::Metadata& metadata = checkpoint.metadata;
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
  return checkpoint;
}

}  // namespace

Adapter::Adapter(Context& ctx, const std::filesystem::path& folder)
    : checkpoint_(open_plain_lora(folder)),
      tensors_(ctx, checkpoint_),
      rank_(checkpoint_.metadata, "r", "rank_pattern"),
      alpha_(checkpoint_.metadata, "lora_alpha", "alpha_pattern") {
  keep_text_tensors(tensors_, kRoot);
  require<FileError>(!tensors_.unused().empty(), checkpoint_.name,
                     " holds no tensors for a language model");
}

bool Adapter::covers(const Name& module) const {
  return tensors_.find({{}, concat(kRoot, module.hf, kEnd)}) != nullptr;
}

LowRank Adapter::take(const Name& module, int64_t rows, int64_t cols) {
  const Name stem{{}, concat(kRoot, module.hf)};
  const io::StoredTensor* a = tensors_.find({{}, concat(stem.hf, kEnd)});
  if (a == nullptr) return {};
  // Patterns speak of the module's name in the model that was trained, which may have had towers.
  const std::string trained =
      a->name.substr(kRoot.size(), a->name.size() - kRoot.size() - kEnd.size());
  const double rank = rank_.of(trained);
  require<FileError>(rank >= 1 && rank <= Settings::kMaxSize, checkpoint_.name, ": ", module.hf,
                     " has the impossible rank ", rank);
  LowRank term{static_cast<int64_t>(rank)};
  term.a = tensors_.floats(stem + ".lora_A.weight", {term.rank, cols});
  term.b = tensors_.floats(stem + ".lora_B.weight", {rows, term.rank});
  const bool stabilized = checkpoint_.metadata.flag("use_rslora", false);
  const auto scale = static_cast<float>(alpha_.of(trained) / (stabilized ? std::sqrt(rank) : rank));
  for (float& value : term.b) value *= scale;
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
