#include "models/load/adapter.h"

#include <algorithm>
#include <cmath>

#include "base/float16.h"
#include "models/load/settings.h"

namespace qmill::models {
namespace {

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
  require<FileError>(!checkpoint_.tensors.empty(), checkpoint_.name, " holds no tensors");
  // A model that also takes images keeps its layers one level down.
  tensors_.rename_all("base_model.model.model.language_model.", "base_model.model.model.");
  tensors_.rename_all("base_model.model.language_model.", "base_model.model.");
}

LowRank Adapter::take(const Name& module, int64_t rows, int64_t cols) {
  const Name stem = Name{{}, "base_model.model."} + module;
  if (!tensors_.find(stem + ".lora_A.weight")) return {};
  const double rank = rank_.of(module.hf);
  require<FileError>(rank >= 1 && rank <= Settings::kMaxSize, checkpoint_.name, ": ", module.hf,
                     " has the impossible rank ", rank);
  LowRank term{static_cast<int64_t>(rank)};
  term.a = tensors_.floats(stem + ".lora_A.weight", {term.rank, cols});
  term.b = tensors_.floats(stem + ".lora_B.weight", {rows, term.rank});
  const bool stabilized = checkpoint_.metadata.flag("use_rslora", false);
  const auto scale =
      static_cast<float>(alpha_.of(module.hf) / (stabilized ? std::sqrt(rank) : rank));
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
