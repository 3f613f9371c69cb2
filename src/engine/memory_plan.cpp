#include "engine/memory_plan.h"

#include <algorithm>
#include <iomanip>
#include <string>

#include "base/require.h"
#include "engine/executor.h"

namespace qmill::engine {
namespace {

constexpr int64_t kMaxContext = 1 << 24;
constexpr int64_t kMaxChunk = 1 << 20;
constexpr int64_t kMaxSequences = 1 << 12;

/// Left free on a GPU for kernels' code, graphs and packing.
constexpr size_t kGpuReserve = size_t{256} << 20;

void require_range(const char* name, int64_t value, int64_t least, int64_t most) {
  require(value >= least && value <= most, name, " is ", value, ", and must be from ", least,
          " to ", most);
}

std::string gigabytes(size_t bytes) {
  return concat(std::fixed, std::setprecision(2), static_cast<double>(bytes) * 1e-9, " GB");
}

Limits limits_for(const ModelOptions& options, const models::DecoderConfig& config, int context) {
  Limits limits{
      .context = context, .sequences = options.sequences, .recurrent = config.recurrent()};
  limits.held_pages = limits.pages_per_sequence();
  if (limits.recurrent) {  // A chunk and the window before it may both end inside a page.
    const int ring = ceil_div(config.layers[0].window + options.chunk, kPageTokens) + 1;
    limits.held_pages = std::min(limits.held_pages, ring);
  }
  int64_t pages = int64_t{limits.held_pages} * options.sequences;
  if (options.cache_tokens > 0)
    pages = std::min(pages, ceil_div(options.cache_tokens, kPageTokens));
  limits.pages = static_cast<int>(pages);
  if (pages < limits.held_pages) limits.context = limits.pages * kPageTokens;
  limits.chunk = static_cast<int>(std::min<int64_t>(options.chunk, pages * kPageTokens));
  return limits;
}

}  // namespace

MemoryPlan plan_memory(Context& ctx, const io::Checkpoint& checkpoint, const ModelOptions& options,
                       size_t free_bytes) {
  require_range("context", options.context, 0, kMaxContext);
  require_range("chunk", options.chunk, 1, kMaxChunk);
  require_range("sequences", options.sequences, 1, kMaxSequences);
  require_range("cache_tokens", options.cache_tokens, 0, kMaxContext * kMaxSequences);
  require(options.cache_tokens == 0 || options.cache_tokens >= options.context, "cache_tokens is ",
          options.cache_tokens, ", less than the context of ", options.context);

  const Device device = ctx.device();
  models::Loader loader(ctx, checkpoint, options, models::Arena(device));
  const auto network = std::make_unique<models::Decoder>(models::load_decoder(loader));
  const auto plan_for = [&](int context) {
    const Limits limits = limits_for(options, network->config(), context);
    models::Arena cache(device);
    const auto history =
        TensorView::contiguous(nullptr, DType::kI32, device, {1, limits.sequences});
    Executor executor(ctx, *network, limits, options.kv_type, models::Arena(device), cache,
                      history);
    return MemoryPlan{limits, loader.bytes(), cache.peak(), executor.measure()};
  };

  const size_t usable = free_bytes - std::min(free_bytes, device.is_cuda() ? kGpuReserve : 0);
  MemoryPlan plan = plan_for(options.context > 0 ? options.context : network->config().context);
  if (options.context == 0 && plan.weight_bytes < usable) {
    // A context that nobody asked for leaves a tenth of the memory beyond the weights to others.
    const size_t budget = usable - (usable - plan.weight_bytes) / 10;
    while (plan.total_bytes() > budget && plan.limits.context > kPageTokens) {
      const int pages = plan.limits.pages_per_sequence();
      plan = plan_for((pages - ceil_div(pages, 16)) * kPageTokens);
    }
  } else if (options.context == 0) {
    plan = plan_for(std::min(plan.limits.context, kPageTokens));
  }
  require<OutOfMemory>(
      plan.total_bytes() <= usable, checkpoint.name, " does not fit on ", device, ": it needs ",
      gigabytes(plan.weight_bytes), " for weights and ",
      gigabytes(plan.cache_bytes + plan.step_bytes), " for a context of ", plan.limits.context,
      options.sequences > 1 ? concat(" in each of ", options.sequences, " sequences") : "",
      ", and ", gigabytes(usable), " are free");
  return plan;
}

}  // namespace qmill::engine
