#include "engine/memory_plan.h"

#include <algorithm>
#include <set>

#include "base/require.h"
#include "engine/step_queues.h"

namespace qmill::engine {
namespace {

constexpr int64_t kMaxContext = 1 << 24;
constexpr int64_t kMaxChunk = 1 << 20;
constexpr int64_t kMaxSequences = 1 << 12;
constexpr int64_t kMaxPages = 1 << 30;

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

class Planner {
 public:
  Planner(Stages& stages, std::span<const Room> rooms, const Networks& networks,
          const ModelOptions& options, Driver driver)
      : stages_(stages),
        rooms_(rooms),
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
      sizes.sequences = on_gpu() ? kDefaultGpuSequences : kDefaultCpuSequences;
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
    MemoryPlan plan{.limits = limits_for(sizes),
                    .cache_tokens = sizes.pool_pages * kPageTokens,
                    .placement = networks_.placement};
    for (size_t stage = 0; stage < rooms_.size(); ++stage)
      plan.stages.push_back({rooms_[stage], networks_.stage_bytes[stage]});
    StepQueues::measure(stages_, networks_, options_.kv_type, plan);
    if (!networks_.host) return plan;
    plan.host_weight_bytes = networks_.host->bytes();
    plan.host_copy_bytes = networks_.host->copy_bytes();
    return plan;
  }

  MemoryPlan best_plan() const {
    // What nobody asked for leaves a tenth of the memory beyond the weights to others.
    const auto is_modest = [](const StagePlan& stage) {
      const size_t room = stage.room.bytes;
      return stage.total_bytes() <= room - (room - std::min(room, stage.weight_bytes)) / 10;
    };
    const bool weights_fit =
        std::ranges::equal(networks_.stage_bytes, rooms_, std::less_equal<>(), {}, &Room::bytes);
    Sizes sizes = wanted();
    while (!weights_fit && shrink(sizes)) continue;  // No plan need be measured.
    MemoryPlan best = plan(sizes);
    while (!std::ranges::all_of(best.stages, is_modest) && shrink(sizes)) best = plan(sizes);
    return best;
  }

  MemoryPlan least_plan() const {
    Sizes sizes = wanted();
    for (Sizes less = sizes; shrink(less) && less.pool_pages * kPageTokens >= kLeastPoolTokens;)
      sizes = less;
    return plan(sizes);
  }

 private:
  bool on_gpu() const { return rooms_[0].device.is_cuda(); }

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
        networks_.host ? !networks_.host->placement().streams : !on_gpu();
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

  Stages& stages_;
  std::span<const Room> rooms_;
  const Networks& networks_;
  const ModelOptions& options_;
  bool scheduled_;
  std::set<int> windows_;
  int64_t state_floats_ = 0;
};

}  // namespace

bool MemoryPlan::fits() const { return std::ranges::all_of(stages, &StagePlan::fits); }

size_t MemoryPlan::host_bytes() const {
  size_t bytes = host_weight_bytes + host_copy_bytes + exchange_bytes;
  for (const StagePlan& stage : stages) bytes += stage.offload.exchange_bytes;
  return bytes;
}

size_t MemoryPlan::sum(size_t StagePlan::*bytes) const {
  size_t total = 0;
  for (const StagePlan& stage : stages) total += stage.*bytes;
  return total;
}

void check_sizes(const ModelOptions& options, Driver driver) {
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

MemoryPlan best_plan(Stages& stages, std::span<const Room> rooms, const Networks& networks,
                     const ModelOptions& options, Driver driver) {
  return Planner(stages, rooms, networks, options, driver).best_plan();
}

MemoryPlan least_plan(Stages& stages, std::span<const Room> rooms, const Networks& networks,
                      const ModelOptions& options, Driver driver) {
  return Planner(stages, rooms, networks, options, driver).least_plan();
}

}  // namespace qmill::engine
