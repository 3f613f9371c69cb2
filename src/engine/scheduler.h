#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "engine/cache/cache_manager.h"
#include "engine/job.h"
#include "engine/step.h"

namespace qmill::engine {

/// Decides what each step computes. It is deterministic, and knows neither device nor thread.
///
/// A step goes through `plan`, `commit` once it is enqueued, `adjustments` if it is adjusted, and
/// `accept` when its samples arrive. The next step may be planned and committed before that
/// `accept`: it then continues from samples that are still on the device.
///
/// A round gives its samples a place at a time, so it takes an `accept` for each place that a row
/// reaches, and if it is adjusted, `adjustments` before each.
class Scheduler {
 public:
  Scheduler(const Limits& limits, ModelInfo model, const DraftPolicy& policy = {});

  /// `request` has passed `check_request`.
  void add(RequestId id, Request request);
  /// These leave alone a request that has ended.
  void cancel(RequestId id);
  void set_paused(RequestId id, bool paused);
  void cancel_all();

  /// Whether a step awaits `accept`, or a request is not paused.
  bool has_work() const;

  /// The next step, which has no rows if nothing can run before the next `accept`.
  const Step& plan();
  void commit();
  /// For the newest step, once all earlier ones are accepted.
  const Adjustments& adjustments();
  /// The samples of the oldest step.
  void accept(std::vector<Sample> samples);
  /// Whether a step awaits `accept`.
  bool awaits_samples() const { return !drawing_.empty(); }
  /// The snapshots after rounds that have turned out to end with a page. They must be enqueued
  /// after those rounds, and before the next `plan`.
  std::vector<StateCopy> take_snapshots() { return std::exchange(snapshots_, {}); }
  /// Fails the requests of the newest step, which was planned or committed, and lacked the memory
  /// to give samples.
  void abort(const std::string& error);

  /// Hands over what has happened since the last call.
  std::vector<Update> take_updates();
  EngineStats stats() const;
  const CacheManager& cache() const { return cache_; }
  /// The oldest first. It is exact after `take_updates`.
  std::span<const std::shared_ptr<Job>> running() const { return running_; }

 private:
  using JobPtr = std::shared_ptr<Job>;

  /// A step that awaits its samples.
  struct Drawing {
    std::vector<JobPtr> jobs;  ///< For each row that draws. Null once it has all of them.
    int drafts = 0;
    int place = 0;  ///< Of the next samples.
  };

  /// If the next step should be a round, reserves its pages and returns its drafts for each row.
  int reserve_round();
  void plan_round(int drafts);
  /// The greatest length that a round may give `job`.
  int stop_of(const Job& job) const;
  /// Counts the place that a round's next sample follows into `job`'s sequence.
  void confirm(Job& job, const Drawing& round, Verdict verdict);

  void plan_running();
  void plan_waiting();
  /// Whether a row of this step is about to compute pages that `job` would otherwise compute too.
  bool can_wait_for_prefix(const Job& job, int cached_pages) const;
  bool admit(const JobPtr& job, int cached_pages);
  /// The tokens that the step can give to `job`.
  int share_of(const Job& job) const;
  void add_row(const JobPtr& job, int count);
  /// Preempts a paused request, if one is running.
  bool preempt_paused();
  void preempt(const JobPtr& job);
  /// Reports `job`'s news, and ends it unless `finish` is `kNone`.
  void settle(const JobPtr& job, Finish finish);
  void fail_for_memory(const JobPtr& job, const std::string& error);
  /// For a request whose logits are not finite.
  void contain_fault(const JobPtr& job);
  /// Takes away all that a request holds, and makes it the next to start.
  void requeue(const JobPtr& job);
  /// Removes from the queues what has ended or has lost its slot.
  void sweep();

  Limits limits_;
  ModelInfo model_;
  DraftPolicy policy_;
  CacheManager cache_;
  std::unordered_map<RequestId, JobPtr> jobs_;
  std::vector<JobPtr> running_;  ///< The oldest first.
  std::deque<JobPtr> waiting_;
  bool waiting_has_ended_ = false;

  Step step_;
  std::vector<JobPtr> step_jobs_;  ///< For each row.
  bool step_committed_ = false;
  int prompt_budget_ = 0;
  bool preempted_ = false;  ///< In planning this step.
  std::deque<Drawing> drawing_;
  std::vector<StateCopy> snapshots_;
  Adjustments adjustments_;

  std::vector<JobPtr> with_news_;
  EngineStats totals_;
};

}  // namespace qmill::engine
