#include "engine/networks.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/require.h"
#include "engine/drafters/model_drafter.h"
#include "engine/drafters/mtp_drafter.h"
#include "engine/drafters/ngram_drafter.h"
#include "engine/drafters/vocabulary.h"
#include "models/families/families.h"

namespace qmill::engine {
namespace {

/// The target's options, less its adapter and its activations, and less quantizing what is
/// quantized already.
ModelOptions options_for(const DraftSource& draft, ModelOptions options) {
  const auto is_unquantized = [](const io::StoredTensor& tensor) {
    return tensor.type == "F32" || tensor.type == "F16" || tensor.type == "BF16";
  };
  options.lora.clear();
  options.activations.reset();
  if (draft.file && !std::ranges::all_of(draft.file->tensors, is_unquantized)) options.quant = {};
  return options;
}

double bytes_each(size_t bytes, int64_t parameters) {
  return static_cast<double>(bytes) / static_cast<double>(parameters);
}

}  // namespace

std::vector<models::StateSpec> Networks::states(KvType kv_type) const {
  std::vector<models::StateSpec> specs = decoder.states(kv_type);
  if (drafter) std::ranges::copy(drafter->states(kv_type), std::back_inserter(specs));
  return specs;
}

Networks load_networks(Stages& stages, const io::Checkpoint& checkpoint,
                       const ModelOptions& options, const DraftSource& draft,
                       const models::Placement& placement, std::span<const models::Arena> arenas,
                       const models::Loader::Progress& progress) {
  Context& ctx = stages[0];
  models::Arena arena = arenas[0];
  auto owned_host = placement.any() ? std::make_unique<models::HostWeights>(
                                          placement, options.threads, arena.measuring())
                                    : nullptr;
  models::HostWeights* const host = owned_host.get();
  const auto with_host = [host](size_t bytes) { return bytes + (host ? host->bytes() : 0); };
  const auto report = [&](size_t bytes) {
    if (progress) progress(with_host(bytes));
  };
  models::Loader target_loader(ctx, checkpoint, options, arena, report, host);
  for (size_t stage = 1; stage < stages.size(); ++stage)
    target_loader.add_stage(stages[stage], arenas[stage], placement.stage_starts[stage - 1]);
  Networks networks{.placement = placement,
                    .host = std::move(owned_host),
                    .decoder = models::load_decoder(target_loader),
                    .parameters = target_loader.parameters(),
                    .layer_bytes = target_loader.layer_bytes(),
                    .warnings = target_loader.warnings(),
                    .activations = target_loader.precision(),
                    .drafts = draft.drafts,
                    .synthetic_rate = draft.synthetic_rate};
  for (size_t stage = 0; stage < stages.size(); ++stage)
    networks.stage_bytes.push_back(target_loader.bytes(stage));
  if (draft.type == DrafterType::kNone) return networks;

  const Workload target{networks.decoder.config(),
                        bytes_each(with_host(target_loader.bytes()), networks.parameters)};
  const Device slowest = placement.any() ? Device::cpu() : ctx.device();
  const size_t first_bytes = target_loader.bytes(0);
  arena.take(first_bytes);
  models::Loader loader(ctx, draft.file ? *draft.file : checkpoint, options_for(draft, options),
                        arena,
                        [&](size_t bytes) { report(target_loader.bytes() - first_bytes + bytes); });
  if (draft.type == DrafterType::kNgrams) {
    networks.policy = policy_for(slowest, target, nullptr);
    networks.drafter = std::make_unique<NgramDrafter>();
  } else if (draft.type == DrafterType::kMtp) {
    models::MtpLayer layer(loader, networks.decoder);
    const Workload own{layer.config(), target.bytes_per_parameter};
    networks.policy = policy_for(slowest, target, &own);
    networks.drafter = std::make_unique<MtpDrafter>(std::move(layer));
  } else {
    models::Decoder model = models::load_decoder(loader);
    const Workload own{model.config(),
                       bytes_each(loader.bytes() - first_bytes, loader.parameters()),
                       /*catches_up=*/true};
    if (arena.measuring())
      require_same_vocabulary(checkpoint, target.config.vocab, *draft.file, own.config.vocab);
    require(std::ranges::none_of(own.config.layers, &models::LayerConfig::recurrent),
            draft.file->name, " is recurrent, and qmill drafts only with models that are not");
    networks.policy = policy_for(slowest, target, &own);
    networks.drafter = std::make_unique<ModelDrafter>(std::move(model), options.chunk);
  }
  networks.policy.fixed = options.speculation.fixed || options.speculation.synthetic_length;
  networks.stage_bytes[0] = loader.bytes();
  return networks;
}

}  // namespace qmill::engine
