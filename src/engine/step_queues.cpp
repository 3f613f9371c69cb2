#include "engine/step_queues.h"

#include <algorithm>
#include <utility>

namespace qmill::engine {

StepQueues::StepQueues(Stages& stages, const Networks& networks, KvType kv_type,
                       const MemoryPlan& plan)
    : StepQueues(stages, networks, kv_type, plan, /*measuring=*/false) {}

StepQueues::StepQueues(Stages& stages, const Networks& networks, KvType kv_type,
                       const MemoryPlan& plan, bool measuring) {
  const auto arena_of = [&](Buffer buffer) {
    return models::Arena(memory_.emplace_back(std::move(buffer)));
  };
  const auto prepare = [&](size_t stage) {
    const StagePlan& own = plan.stages[stage];
    const Device device = stages[stage].device();
    caches_.push_back(arena_of(Buffer(device, own.cache_bytes)));
    if (networks.host) {
      offloads_.emplace_back(stages, stage, *networks.host,
                             measuring ? std::nullopt : std::optional(own.offload));
    }
    return models::Runner(stages[stage], arena_of(Buffer(device, own.step_bytes)),
                          networks.host ? &offloads_.back() : nullptr);
  };
  const models::Runner first = prepare(0);
  std::vector<models::Runner> runners;
  for (size_t stage = 1; stage < stages.size(); ++stage) runners.push_back(prepare(stage));
  const models::LaterStages later(
      stages, std::move(runners),
      arena_of(Buffer::pinned(stages[0].device(), plan.exchange_bytes)));

  executor_ =
      std::make_unique<Executor>(stages, networks, plan.limits, kv_type, first, later, caches_);
  if (networks.drafter)
    speculator_ =
        std::make_unique<Speculator>(stages, networks, plan.limits, *executor_, caches_[0]);
}

void StepQueues::measure(Stages& stages, const Networks& networks, KvType kv_type,
                         MemoryPlan& plan) {
  StepQueues queues(stages, networks, kv_type, plan, /*measuring=*/true);
  const auto make_room_for = [&](auto& queue) {
    const size_t first_bytes = queue.measure();
    models::LaterStages& later = queue.later_stages();
    for (size_t stage = 0; stage < stages.size(); ++stage) {
      size_t& bytes = plan.stages[stage].step_bytes;
      bytes = std::max(bytes, stage == 0 ? first_bytes : later.scratch(stage).peak());
    }
    plan.exchange_bytes = std::max(plan.exchange_bytes, later.exchange().peak());
  };
  if (queues.speculator_) make_room_for(*queues.speculator_);
  make_room_for(*queues.executor_);
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    plan.stages[stage].cache_bytes = queues.caches_[stage].peak();
    if (networks.host) plan.stages[stage].offload = queues.offloads_[stage].measured();
  }
}

StepQueue& StepQueues::queue_for(const Step& step) {
  if (step.drafts > 0) return *speculator_;
  return *executor_;
}

}  // namespace qmill::engine
