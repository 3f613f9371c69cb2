#include "engine/loaded_model.h"

#include "models/families/families.h"
#include "models/load/stop_ids.h"

namespace qmill::engine {

LoadedModel::LoadedModel(const io::Checkpoint& checkpoint, const ModelOptions& options,
                         Driver driver)
    : ctx_(options.device, options.threads), stream_(options.device) {
  const DraftSource draft = plan(checkpoint, options, driver);
  weights_ = Buffer(options.device, plan_.weight_bytes);
  ctx_.set_stream(stream_.handle());
  ctx_.promise_constant_weights();
  const auto progress = [&](size_t done) {
    if (options.progress) options.progress(done, plan_.weight_bytes + plan_.host_weight_bytes);
  };
  networks_ = std::make_unique<Networks>(load_networks(
      ctx_, checkpoint, options, draft, plan_.placement, models::Arena(weights_), progress));

  // Allocated last, so that packing can use this memory.
  cache_ = Buffer(options.device, plan_.cache_bytes);
  step_memory_ = Buffer(options.device, plan_.step_bytes);
  if (networks_->host)
    offload_ = std::make_unique<models::Offload>(ctx_, *networks_->host, plan_.offload);
  models::Arena cache(cache_);
  executor_ = std::make_unique<Executor>(ctx_, *networks_, plan_.limits, options.kv_type,
                                         models::Arena(step_memory_), cache, offload_.get());
  if (networks_->drafter)
    speculator_ = std::make_unique<Speculator>(ctx_, *networks_, plan_.limits, *executor_, cache);
  synchronize(ctx_);
  info_ = {.architecture = models::architecture_of(checkpoint),
           .device = options.device,
           .vocab_size = networks_->decoder.config().vocab,
           .context = plan_.limits.context,
           .trained_context = networks_->decoder.config().context,
           .chunk = plan_.limits.chunk,
           .sequences = plan_.limits.sequences,
           .recurrent = plan_.limits.recurrent(),
           .parameters = networks_->parameters,
           .weight_bytes = plan_.weight_bytes,
           .cache_bytes = plan_.cache_bytes,
           .cache_tokens = plan_.cache_tokens,
           .stop_ids = models::stop_ids(checkpoint),
           .drafter = draft.type,
           .max_drafts = draft.drafts,
           .warnings = networks_->warnings,
           .activations = networks_->activations,
           .host_bytes = plan_.host_weight_bytes,
           .host_layers = plan_.placement.host_layers,
           .host_expert_layers = plan_.placement.host_expert_layers,
           .streams_weights = plan_.placement.streams};
}

DraftSource LoadedModel::plan(const io::Checkpoint& checkpoint, const ModelOptions& options,
                              Driver driver) {
  const auto plan_with = [&](const DraftSource& draft) {
    return plan_memory(ctx_, checkpoint, options, free_memory(options.device), driver, draft);
  };
  // An MTP layer that nobody asked for must neither stop its model nor push that off the device.
  if (driver == Driver::kScheduler) {
    check_speculation(options.speculation);
    const bool automatic = is_automatic(options.speculation);
    try {
      DraftSource draft = choose_drafter(checkpoint, options.speculation);
      plan_ = plan_with(draft);
      if (!automatic || draft.type == DrafterType::kNone || !plan_.placement.any() ||
          plan_with({}).placement.any())
        return draft;
    } catch (const Error&) {
      if (!automatic) throw;
    }
  }
  plan_ = plan_with({});
  return {};
}

StepQueue& LoadedModel::queue_for(const Step& step) {
  if (step.drafts > 0) return *speculator_;
  return *executor_;
}

LoadedModel::~LoadedModel() {
  try {
    synchronize(ctx_);            // Steps in flight use the memory that is about to go.
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch)
    // A device that has failed runs nothing.
  }
}

}  // namespace qmill::engine
