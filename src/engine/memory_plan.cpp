#include "engine/memory_plan.h"

#include <algorithm>
#include <iomanip>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "base/require.h"
#include "engine/drafters/speculator.h"
#include "engine/executor.h"
#include "engine/placement.h"

namespace qmill::engine {
namespace {

constexpr int64_t kMaxContext = 1 << 24;
constexpr int64_t kMaxChunk = 1 << 20;
constexpr int64_t kMaxSequences = 1 << 12;
constexpr int64_t kMaxPages = 1 << 30;

/// Left free on a GPU for kernels' code, graphs and packing.
constexpr size_t kGpuReserve = size_t{256} << 20;

// For a scheduler whose user has not said how many requests will come. That user may have other
// plans for the memory, so the pool has this many tokens, or one whole context if that is more.
constexpr int kDefaultGpuSequences = 64;
constexpr int kDefaultCpuSequences = 16;
constexpr int kDefaultPoolTokens = 32768;
constexpr int64_t kDefaultStateFloats = int64_t{2} << 30;

/// Requests join and leave only between steps, and a whole chunk can take a CPU minutes.
constexpr int kCpuSchedulerChunk = 256;

/// A group with a window has at least this fraction of the pages of one without. Those serve short
/// requests, which a window does not spare any pages, and the prefix cache.
constexpr int kWindowPoolDivisor = 6;

/// Weights move to the host rather than leave the pool with fewer tokens than this.
constexpr int64_t kLeastPoolTokens = 4096;
/// Copies for streaming are pinned, so they are made only if much of the host's memory stays free.
constexpr double kMostHostShareWithCopies = 0.6;

/// Each running request holds one, and leaves up to three behind.
constexpr int snapshots_for(int sequences) { return 2 * sequences + 4; }

/// What can be traded for memory.
struct Sizes {
  int context = 0;
  int sequences = 0;
  int64_t pool_pages = 0;  ///< Of a group without a window.
};

void require_range(const char* name, int64_t value, int64_t least, int64_t most) {
  require(value >= least && value <= most, name, " is ", value, ", and must be from ", least,
          " to ", most);
}

void check(const ModelOptions& options, Driver driver) {
  require_range("context", options.context, 0, kMaxContext);
  require_range("chunk", options.chunk, 1, kMaxChunk);
  require_range("sequences", options.sequences, driver == Driver::kScheduler ? 0 : 1,
                kMaxSequences);
  require_range("cache_tokens", options.cache_tokens, 0, kMaxContext * kMaxSequences);
  require_range("gpu_layers", options.gpu_layers.value_or(1), 1, INT32_MAX);
  require_range("cpu_expert_layers", options.cpu_expert_layers.value_or(0), 0, INT32_MAX);
  require(options.cache_tokens == 0 || options.cache_tokens >= options.context, "cache_tokens is ",
          options.cache_tokens, ", less than the context of ", options.context);
}

std::string gigabytes(size_t bytes) {
  return concat(std::fixed, std::setprecision(2), static_cast<double>(bytes) * 1e-9, " GB");
}

class Planner {
 public:
  Planner(Context& ctx, const Networks& networks, const ModelOptions& options, Driver driver)
      : ctx_(ctx),
        networks_(networks),
        options_(options),
        scheduled_(driver == Driver::kScheduler) {
    for (const models::StateSpec& spec : networks.states(options.kv_type)) {
      if (const auto* kv = std::get_if<models::PagedKv>(&spec)) windows_.insert(kv->window);
      if (const auto* state = std::get_if<models::RecurrentState>(&spec))
        state_floats_ += state->floats;
    }
  }

  /// What the options ask for, where memory is no concern.
  Sizes wanted() const {
    Sizes sizes{options_.context > 0 ? options_.context : networks_.decoder.config().context,
                options_.sequences};
    if (sizes.sequences == 0)
      sizes.sequences = ctx_.device().is_cuda() ? kDefaultGpuSequences : kDefaultCpuSequences;
    while (options_.sequences == 0 && sizes.sequences > 1 &&
           (sizes.sequences + snapshots_for(sizes.sequences)) * state_floats_ >
               kDefaultStateFloats) {
      sizes.sequences /= 2;
    }
    const int64_t context_pages = pages_for(sizes.context);
    sizes.pool_pages = std::min(context_pages * sizes.sequences, kMaxPages);
    // A recurrent model's cache has a fixed size, however long its sequences.
    if (options_.cache_tokens > 0 && (state_floats_ == 0 || windows_.contains(0))) {
      const int64_t pages = std::min(ceil_div(options_.cache_tokens, kPageTokens), kMaxPages);
      sizes.pool_pages = scheduled_ ? pages : std::min(pages, sizes.pool_pages);
      if (pages < context_pages) sizes.context = static_cast<int>(pages) * kPageTokens;
    } else if (options_.sequences == 0 && !options_.fill_memory) {
      sizes.pool_pages = std::min(sizes.pool_pages,
                                  std::max<int64_t>(context_pages, pages_for(kDefaultPoolTokens)));
    }
    return sizes;
  }

  /// Gives up a little of what nobody asked for: the pool beyond one context, then sequences where
  /// each has a state, and then the context. False if nothing is left to give up.
  bool shrink(Sizes& sizes) const {
    const auto less = [](int64_t pages) { return pages - ceil_div(pages, 16); };
    const int context_pages = pages_for(sizes.context);
    if (scheduled_ && options_.cache_tokens == 0 && sizes.pool_pages > context_pages) {
      sizes.pool_pages = std::max<int64_t>(less(sizes.pool_pages), context_pages);
    } else if (options_.sequences == 0 && sizes.sequences > 1 &&
               (state_floats_ > 0 || !can_cut_context(sizes))) {
      sizes.sequences /= 2;
    } else if (can_cut_context(sizes)) {
      sizes.context = static_cast<int>(less(context_pages)) * kPageTokens;
      sizes.pool_pages =
          std::min(sizes.pool_pages, less(context_pages) * (scheduled_ ? 1 : sizes.sequences));
    } else {
      return false;
    }
    return true;
  }

  MemoryPlan plan(const Sizes& sizes) const {
    const Limits limits = limits_for(sizes);
    models::HostWeights* const host = networks_.host.get();
    const auto offload = host ? std::make_unique<models::Offload>(ctx_, *host) : nullptr;
    models::Arena cache(ctx_.device());
    Executor executor(ctx_, networks_, limits, options_.kv_type, models::Arena(ctx_.device()),
                      cache, offload.get());
    const size_t round_bytes =
        networks_.drafter ? Speculator(ctx_, networks_, limits, executor, cache).measure() : 0;
    MemoryPlan plan{limits, sizes.pool_pages * kPageTokens, networks_.bytes, cache.peak(),
                    std::max(executor.measure(), round_bytes)};
    if (host == nullptr) return plan;
    plan.placement = host->placement();
    plan.host_weight_bytes = host->bytes();
    plan.host_copy_bytes = host->copy_bytes();
    plan.offload = offload->measured();
    return plan;
  }

  /// The largest plan for `usable` bytes, or else the smallest of all.
  MemoryPlan best_plan(size_t usable) const {
    // What nobody asked for leaves a tenth of the memory beyond the weights to others.
    const size_t budget = usable - (usable - std::min(usable, networks_.bytes)) / 10;
    Sizes sizes = wanted();
    while (networks_.bytes > usable && shrink(sizes)) continue;  // No plan need be measured.
    MemoryPlan best = plan(sizes);
    while (best.total_bytes() > budget && shrink(sizes)) best = plan(sizes);
    return best;
  }

 private:
  bool can_cut_context(const Sizes& sizes) const {
    const bool pool_is_fixed = scheduled_ && options_.cache_tokens > 0;
    return options_.context == 0 && sizes.context > kPageTokens && !pool_is_fixed;
  }

  Limits limits_for(const Sizes& sizes) const {
    Limits limits{.context = sizes.context,
                  .chunk = static_cast<int>(
                      std::min<int64_t>(options_.chunk, sizes.pool_pages * kPageTokens)),
                  .sequences = sizes.sequences,
                  .state_floats = state_floats_,
                  .drafts = networks_.drafts};
    const bool cpu_takes_prompts =
        networks_.host ? !networks_.host->placement().streams : !ctx_.device().is_cuda();
    if (scheduled_ && cpu_takes_prompts) limits.chunk = std::min(limits.chunk, kCpuSchedulerChunk);
    if (scheduled_ && limits.recurrent()) limits.snapshots = snapshots_for(sizes.sequences);

    // A caller may rewind any sequence but a recurrent one, and so needs the pages behind windows.
    const bool frees = scheduled_ || limits.recurrent();
    std::set<int> windows;
    for (const int window : windows_) windows.insert(frees && window < sizes.context ? window : 0);
    for (const int window : windows) {
      const int64_t pages = window == 0 ? sizes.pool_pages : window_pages(limits, sizes, window);
      limits.groups.push_back({window, static_cast<int>(std::min(pages, sizes.pool_pages))});
    }
    return limits;
  }

  /// Enough for the window of each sequence, and for a chunk that is cut among them in any way.
  int64_t window_pages(const Limits& limits, const Sizes& sizes, int window) const {
    const bool beside_full_layers = windows_.contains(0);
    const int64_t sequences = options_.sequences == 0 && beside_full_layers
                                  ? ceil_div(sizes.pool_pages, limits.pages_per_sequence())
                                  : sizes.sequences;
    int64_t pages = sequences * (limits.held_pages(window, 1) + 1) + pages_for(limits.chunk);
    if (beside_full_layers) pages = std::max(pages, sizes.pool_pages / kWindowPoolDivisor);
    if (!scheduled_ || options_.cache_tokens == 0) return pages;
    return std::max<int64_t>(std::min(pages, ceil_div(options_.cache_tokens, kPageTokens)),
                             limits.held_pages(window, limits.chunk));
  }

  Context& ctx_;
  const Networks& networks_;
  const ModelOptions& options_;
  bool scheduled_;
  std::set<int> windows_;
  int64_t state_floats_ = 0;
};

/// Plans a model for one amount of free memory, with and without the host's help.
class Fitter {
 public:
  Fitter(Context& ctx, const io::Checkpoint& checkpoint, const ModelOptions& options, size_t usable,
         Driver driver, const DraftSource& draft)
      : ctx_(ctx),
        checkpoint_(checkpoint),
        options_(options),
        usable_(usable),
        driver_(driver),
        draft_(draft),
        whole_(measure({})),
        least_tokens_(
            std::min(planner(whole_).wanted().pool_pages * kPageTokens, kLeastPoolTokens)) {}

  /// It may not fit.
  MemoryPlan plan(size_t host_free) const {
    MemoryPlan alone = planner(whole_).best_plan(usable_);
    const std::optional<models::Placement> asked = asked_placement(options_, config());
    if (!ctx_.device().is_cuda() || (asked ? !asked->any() : fits(alone))) return alone;

    MemoryPlan shared = with_host(asked, /*streams=*/true);
    const double share = static_cast<double>(shared.host_bytes()) / static_cast<double>(host_free);
    if (!fits(shared) || shared.offload.slot_bytes == 0 || share > kMostHostShareWithCopies)
      shared = with_host(asked, /*streams=*/false);
    const bool helps = fits(shared) && shared.host_bytes() <= host_free;
    return asked || helps || alone.total_bytes() > usable_ ? shared : alone;
  }

 private:
  const models::DecoderConfig& config() const { return whole_.decoder.config(); }
  Networks measure(const models::Placement& placement) const {
    return load_networks(ctx_, checkpoint_, options_, draft_, placement,
                         models::Arena(ctx_.device()));
  }
  Planner planner(const Networks& networks) const { return {ctx_, networks, options_, driver_}; }
  MemoryPlan plan_for(const models::Placement& placement) const {
    return planner(measure(placement)).best_plan(usable_);
  }
  bool fits(const MemoryPlan& plan) const {
    return plan.total_bytes() <= usable_ && plan.cache_tokens >= least_tokens_;
  }

  MemoryPlan with_host(const std::optional<models::Placement>& asked, bool streams) const {
    if (asked) return plan_for({asked->host_layers, asked->host_expert_layers, streams});
    return plan_for(least_placement(
        config(), streams, [&](const models::Placement& tried) { return fits(plan_for(tried)); }));
  }

  Context& ctx_;
  const io::Checkpoint& checkpoint_;
  const ModelOptions& options_;
  size_t usable_;
  Driver driver_;
  const DraftSource& draft_;
  Networks whole_;
  int64_t least_tokens_;
};

}  // namespace

MemoryPlan plan_memory(Context& ctx, const io::Checkpoint& checkpoint, const ModelOptions& options,
                       size_t free_bytes, Driver driver, const DraftSource& draft) {
  check(options, driver);
  const Device device = ctx.device();
  const size_t usable = free_bytes - std::min(free_bytes, device.is_cuda() ? kGpuReserve : 0);
  const size_t host_free = free_memory(Device::cpu());
  MemoryPlan plan = Fitter(ctx, checkpoint, options, usable, driver, draft).plan(host_free);

  const int sequences = plan.limits.sequences;
  require<OutOfMemory>(
      plan.total_bytes() <= usable, checkpoint.name, " does not fit on ", device, ": it needs ",
      gigabytes(plan.weight_bytes), " for weights and ",
      gigabytes(plan.total_bytes() - plan.weight_bytes), " for a context of ", plan.limits.context,
      sequences > 1 ? concat(" (", plan.cache_tokens, " tokens over ", sequences, " sequences)")
                    : "",
      ", and ", gigabytes(usable), " are free");
  require<OutOfMemory>(plan.host_bytes() <= host_free, checkpoint.name, " does not fit on ", device,
                       " and the CPU: it needs ", gigabytes(plan.host_bytes()),
                       " of the host's memory, and ", gigabytes(host_free), " are free");
  return plan;
}

}  // namespace qmill::engine
