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
    : model_(checkpoint, options, Driver::kScheduler), scheduler_(model_.limits(), model_.info()) {}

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
  Executor& executor = model_.executor();
  const Step& step = timed([&]() -> const Step& { return scheduler_.plan(); });
  if (step.rows.empty()) return drain_to(0);
  if (!enqueued(scheduler_, [&] { executor.start(step); })) return;
  timed([&] { scheduler_.commit(); });
  if (step.adjusted) {  // The device computes the logits meanwhile.
    drain_to(0);
    const Adjustments& adjustments = scheduler_.adjustments();
    enqueued(scheduler_, [&] { executor.finish(adjustments); });
  }
  // On the CPU a step has ended when it is enqueued, so its tokens need not wait for the next.
  drain_to(info().device.is_cuda() ? 1 : 0);
}

void Pipeline::drain_to(int steps) {
  while (model_.executor().in_flight() > steps) {
    std::vector<Sample> samples = model_.executor().collect();
    timed([&] { scheduler_.accept(std::move(samples)); });
  }
}

}  // namespace qmill::engine
