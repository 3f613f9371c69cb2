#include "engine/loaded_model.h"

#include <utility>

#include "models/families/families.h"
#include "models/load/stop_ids.h"

namespace qmill::engine {

namespace {

/// Greater for a plan that takes more from the machine.
auto reach_of(const MemoryPlan& plan) {
  return std::pair(plan.placement.any(), plan.stages.size());
}

}  // namespace

LoadedModel::LoadedModel(const io::Checkpoint& checkpoint, const ModelOptions& options,
                         Driver driver) {
  std::vector<std::string> warnings;
  const DraftSource draft = plan(checkpoint, options, driver, warnings);
  std::vector<Device> devices;
  for (const StagePlan& stage : plan_.stages) devices.push_back(stage.room.device);
  stages_ = std::make_unique<Stages>(devices, options.threads);
  std::vector<models::Arena> arenas;
  for (size_t stage = 0; stage < devices.size(); ++stage) {
    weights_.emplace_back((*stages_)[stage].device(), plan_.stages[stage].weight_bytes);
    arenas.emplace_back(weights_.back());
  }
  const size_t weight_bytes = plan_.sum(&StagePlan::weight_bytes);
  const auto progress = [&](size_t done) {
    if (options.progress) options.progress(done, weight_bytes + plan_.host_weight_bytes);
  };
  networks_ = std::make_unique<Networks>(
      load_networks(*stages_, checkpoint, options, draft, plan_.placement, arenas, progress));
  warnings.insert(warnings.end(), networks_->warnings.begin(), networks_->warnings.end());

  // Allocated last, so that packing can use this memory.
  queues_ = std::make_unique<StepQueues>(*stages_, *networks_, options.kv_type, plan_);
  stages_->synchronize();
  info_ = {.architecture = models::architecture_of(checkpoint),
           .device = devices[0],
           .vocab_size = networks_->decoder.config().vocab,
           .context = plan_.limits.context,
           .trained_context = networks_->decoder.config().context,
           .chunk = plan_.limits.chunk,
           .sequences = plan_.limits.sequences,
           .recurrent = plan_.limits.recurrent(),
           .parameters = networks_->parameters,
           .weight_bytes = weight_bytes,
           .cache_bytes = plan_.sum(&StagePlan::cache_bytes),
           .cache_tokens = plan_.cache_tokens,
           .stop_ids = models::stop_ids(checkpoint),
           .drafter = draft.type,
           .max_drafts = draft.drafts,
           .warnings = std::move(warnings),
           .activations = networks_->activations,
           .host_bytes = plan_.host_weight_bytes,
           .host_layers = plan_.placement.host_layers,
           .host_expert_layers = plan_.placement.host_expert_layers,
           .streams_weights = plan_.placement.streams,
           .stages = describe_stages()};
}

std::vector<StageInfo> LoadedModel::describe_stages() const {
  std::vector<int> bounds = plan_.placement.stage_starts;
  bounds.insert(bounds.begin(), 0);
  bounds.push_back(static_cast<int>(networks_->decoder.config().layers.size()));
  std::vector<StageInfo> stages;
  for (size_t i = 0; i < plan_.stages.size(); ++i) {
    const StagePlan& own = plan_.stages[i];
    stages.push_back({own.room.device, bounds[i + 1] - bounds[i], own.weight_bytes});
  }
  return stages;
}

DraftSource LoadedModel::plan(const io::Checkpoint& checkpoint, const ModelOptions& options,
                              Driver driver, std::vector<std::string>& warnings) {
  const auto plan_with = [&](const DraftSource& draft) {
    return plan_memory(checkpoint, options, Machine::around(options.device, options.threads),
                       driver, draft);
  };
  // An MTP layer that nobody asked for must neither stop its model nor push that onto more devices.
  if (driver == Driver::kScheduler) {
    check_speculation(options.speculation);
    const bool automatic = is_automatic(options.speculation);
    try {
      DraftSource draft = choose_drafter(checkpoint, options.speculation);
      plan_ = plan_with(draft);
      const bool on_one_device = !plan_.placement.any() && plan_.stages.size() == 1;
      if (!automatic || draft.type == DrafterType::kNone || on_one_device ||
          reach_of(plan_) <= reach_of(plan_with({})))
        return draft;
      warnings.emplace_back("running without the MTP layer, which does not fit beside the model");
    } catch (const Error& error) {
      if (!automatic) throw;
      warnings.push_back(std::string("running without the MTP layer: ") + error.what());
    }
  }
  plan_ = plan_with({});
  return {};
}

}  // namespace qmill::engine
