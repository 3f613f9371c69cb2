#include "engine/pipeline.h"

#include <chrono>
#include <new>
#include <utility>

#include "qmill/error.h"

namespace qmill::engine {
namespace {

/// Adds its lifetime to a total.
class Stopwatch {
 public:
  explicit Stopwatch(double& seconds) : seconds_(seconds) {}
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch() { seconds_ += std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;

  double& seconds_;
  Clock::time_point start_ = Clock::now();
};

/// Whether `enqueue` had the memory that it needs. If not, the newest step's requests fail.
template <class Enqueue>
bool enqueued(Scheduler& scheduler, const Enqueue& enqueue) {
  try {
    enqueue();
    return true;
  } catch (const OutOfMemory& error) {
    scheduler.abort(error.what());
  } catch (const std::bad_alloc&) {
    scheduler.abort("out of host memory");
  }
  return false;
}

}  // namespace

Pipeline::Pipeline(const io::Checkpoint& checkpoint, const ModelOptions& options)
    : model_(checkpoint, options, Driver::kScheduler),
      scheduler_(model_.limits(), model_.info(), model_.draft_policy()),
      queue_(&model_.executor()) {}

EngineStats Pipeline::stats() const {
  EngineStats stats = scheduler_.stats();
  stats.scheduling_seconds = scheduling_seconds_;
  return stats;
}

template <class Work>
decltype(auto) Pipeline::timed(const Work& work) {
  const Stopwatch stopwatch(scheduling_seconds_);
  return work();
}

void Pipeline::advance() {
  const Step& step = timed([&]() -> const Step& { return scheduler_.plan(); });
  if (step.rows.empty()) {
    drain_to(0);
  } else {
    queue_ = &model_.queue_for(step);
    if (!enqueued(scheduler_, [&] { queue_->start(step); })) return;
    timed([&] { scheduler_.commit(); });
    if (step.adjusted) adjust(step);
    // On the CPU a step has ended when it is enqueued, so its tokens need not wait for the next.
    drain_to(info().device.is_cuda() ? 1 : 0);
  }
  model_.executor().state().copy(scheduler_.take_snapshots());
}

void Pipeline::adjust(const Step& step) {
  drain_to(0);
  do {
    const Adjustments& adjustments = scheduler_.adjustments();
    if (!enqueued(scheduler_, [&] { queue_->finish(adjustments); }) || step.drafts == 0) return;
    drain_to(0);  // A round's next place depends on these samples.
  } while (scheduler_.awaits_samples());
}

void Pipeline::drain_to(int steps) {
  while (queue_->in_flight() > steps) {
    std::vector<Sample> samples = queue_->collect();
    timed([&] { scheduler_.accept(std::move(samples)); });
  }
}

}  // namespace qmill::engine
