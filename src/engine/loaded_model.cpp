#include "engine/loaded_model.h"

#include "models/families/families.h"
#include "models/load/stop_ids.h"

namespace qmill::engine {

LoadedModel::LoadedModel(const io::Checkpoint& checkpoint, const ModelOptions& options,
                         Driver driver)
    : ctx_(options.device, options.threads),
      stream_(options.device),
      plan_(plan_memory(ctx_, checkpoint, options, free_memory(options.device), driver)),
      weights_(options.device, plan_.weight_bytes) {
  ctx_.set_stream(stream_.handle());
  ctx_.promise_constant_weights();
  models::Loader loader(ctx_, checkpoint, options, models::Arena(weights_), [&](size_t done) {
    if (options.progress) options.progress(done, plan_.weight_bytes);
  });
  decoder_ = std::make_unique<models::Decoder>(models::load_decoder(loader));

  // Allocated last, so that packing can use this memory.
  cache_ = Buffer(options.device, plan_.cache_bytes);
  step_memory_ = Buffer(options.device, plan_.step_bytes);
  models::Arena cache(cache_);
  executor_ = std::make_unique<Executor>(ctx_, *decoder_, plan_.limits, options.kv_type,
                                         models::Arena(step_memory_), cache);
  synchronize(ctx_);
  info_ = {.architecture = models::architecture_of(checkpoint),
           .device = options.device,
           .vocab_size = decoder_->config().vocab,
           .context = plan_.limits.context,
           .trained_context = decoder_->config().context,
           .chunk = plan_.limits.chunk,
           .sequences = plan_.limits.sequences,
           .recurrent = plan_.limits.recurrent(),
           .parameters = loader.parameters(),
           .weight_bytes = plan_.weight_bytes,
           .cache_bytes = plan_.cache_bytes,
           .cache_tokens = plan_.cache_tokens,
           .stop_ids = models::stop_ids(checkpoint)};
}

LoadedModel::~LoadedModel() {
  try {
    synchronize(ctx_);            // Steps in flight use the memory that is about to go.
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch)
    // A device that has failed runs nothing.
  }
}

}  // namespace qmill::engine
