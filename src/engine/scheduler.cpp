#include "engine/scheduler.h"

#include <algorithm>
#include <new>
#include <utility>

namespace qmill::engine {
namespace {

bool is_running(const Job& job) { return job.sequence.slot != Sequence::kNoSlot; }

/// How many pages, up to `most`, two sequences have in common.
int common_pages(const Sequence& a, const Sequence& b, int most) {
  const auto end = a.prefixes.begin() + std::min<int64_t>(most, std::ssize(b.prefixes));
  return static_cast<int>(std::mismatch(a.prefixes.begin(), end, b.prefixes.begin()).first -
                          a.prefixes.begin());
}

}  // namespace

Scheduler::Scheduler(const Limits& limits, ModelInfo model, const DraftPolicy& policy)
    : limits_(limits), model_(std::move(model)), policy_(policy), cache_(limits) {}

void Scheduler::add(RequestId id, Request request) {
  const bool wants_nothing =
      request.max_tokens == 0 && request.prompt_output == PromptOutput::kNone;
  const auto job = std::make_shared<Job>(id, std::move(request), model_);
  if (wants_nothing) return settle(job, Finish::kLength);
  if (job->uses_cache()) cache_.enter(job->sequence, job->tokens(), job->usable_pages());
  jobs_.emplace(id, job);
  waiting_.push_back(job);
}

void Scheduler::cancel(RequestId id) {
  if (const auto entry = jobs_.find(id); entry != jobs_.end())
    settle(JobPtr(entry->second), Finish::kCancelled);
}

void Scheduler::set_paused(RequestId id, bool paused) {
  if (const auto entry = jobs_.find(id); entry != jobs_.end()) entry->second->paused = paused;
}

void Scheduler::cancel_all() {
  while (!jobs_.empty()) cancel(jobs_.begin()->first);
}

bool Scheduler::has_work() const {
  return !drawing_.empty() ||
         std::ranges::any_of(jobs_, [](const auto& entry) { return !entry.second->paused; });
}

const Step& Scheduler::plan() {
  sweep();
  step_ = {};
  step_jobs_.clear();
  step_committed_ = preempted_ = false;
  const int drafts = limits_.drafts > 0 ? reserve_round() : 0;
  // Rounds and other steps are never in flight together.
  if (!drawing_.empty() && (drawing_.back().drafts > 0) != (drafts > 0)) return step_;
  if (drafts > 0) {
    plan_round(drafts);
    return step_;
  }
  // Each request that decodes has its token, and prompts share what is left.
  const auto decoding = std::ranges::count(running_, 1, &Job::ready_tokens);
  prompt_budget_ = std::min(limits_.chunk, limits_.step_tokens() - static_cast<int>(decoding));
  plan_running();
  if (!preempted_) plan_waiting();
  return step_;
}

int Scheduler::share_of(const Job& job) const {
  const int ready = job.ready_tokens();
  if (ready <= 1) return ready;
  const int start = job.sequence.length;
  return cache_.next_stop(job.sequence, start + std::min(ready, prompt_budget_)) - start;
}

void Scheduler::plan_running() {
  for (const JobPtr& job : running_) {
    const int count = is_running(*job) ? share_of(*job) : 0;
    if (count == 0) continue;
    while (is_running(*job) && !cache_.reserve(job->sequence, job->sequence.length + count)) {
      // The oldest request always goes on, since one alone fits.
      if (!preempt_paused())
        preempt(*std::find_if(running_.rbegin(), running_.rend(),
                              [](const JobPtr& other) { return is_running(*other); }));
    }
    if (!is_running(*job)) continue;
    if (job->ready_tokens() > 1) prompt_budget_ -= count;
    add_row(job, count);
  }
  sweep();
}

void Scheduler::plan_waiting() {
  int deferred = 0;
  for (size_t i = 0; i < waiting_.size() && prompt_budget_ > 0 && deferred < limits_.sequences;
       ++i) {
    const JobPtr job = waiting_[i];
    if (job->paused) continue;
    if (job->awaits_sample()) break;
    const int cached_pages = cache_.cached_pages(job->sequence, job->usable_pages());
    if (can_wait_for_prefix(*job, cached_pages)) {
      ++deferred;
    } else if (admit(job, cached_pages)) {
      waiting_.erase(waiting_.begin() + static_cast<int64_t>(i--));
    } else if (!preempt_paused()) {
      break;
    }  // The paused request now heads the queue, so this one comes up again.
  }
}

bool Scheduler::can_wait_for_prefix(const Job& job, int cached_pages) const {
  if (cached_pages == job.usable_pages()) return false;
  const Prefix* next = job.sequence.prefixes[cached_pages];
  return std::ranges::any_of(step_.rows, [&](const Row& row) {
    const Sequence& other = *row.sequence;
    return std::ssize(other.prefixes) > cached_pages && other.prefixes[cached_pages] == next &&
           other.length < common_pages(job.sequence, other, job.usable_pages()) * kPageTokens;
  });
}

bool Scheduler::admit(const JobPtr& job, int cached_pages) {
  if (!cache_.has_free_slot()) return false;
  Sequence& sequence = job->sequence;
  const std::optional<StateCopy> restore = cache_.attach(sequence, cached_pages);
  const int count = share_of(*job);
  if (!cache_.has_room(sequence, static_cast<int>(job->tokens().size())) ||
      !cache_.reserve(sequence, sequence.length + count)) {
    cache_.release(sequence);
    return false;
  }
  job->took_from_cache |= cached_pages > 0;
  if (restore) step_.restores.push_back(*restore);
  if (!std::exchange(job->started, true)) {
    job->update.cached_tokens = sequence.length;
    totals_.cached_tokens += sequence.length;
    totals_.prompt_tokens += std::ssize(job->tokens());
  }
  running_.push_back(job);
  prompt_budget_ -= count;
  add_row(job, count);
  return true;
}

void Scheduler::add_row(const JobPtr& job, int count) {
  try {
    step_.rows.push_back(job->plan_row(count));
  } catch (const std::bad_alloc&) {  // A chunk's logits can take gigabytes.
    return fail_for_memory(job, "out of host memory");
  }
  const Row& row = step_.rows.back();
  step_jobs_.push_back(job);
  step_.adjusted |= row.draw && job->is_adjusted();
  if (!job->uses_cache()) return;
  if (const auto snapshot = cache_.plan_snapshot(job->sequence, job->sequence.length + count)) {
    step_.snapshots.push_back(*snapshot);
  }
}

bool Scheduler::preempt_paused() {
  const auto paused = std::ranges::find_if(
      running_, [](const JobPtr& job) { return job->paused && is_running(*job); });
  if (paused == running_.end()) return false;
  preempt(*paused);
  return true;
}

void Scheduler::requeue(const JobPtr& job) {
  if (is_running(*job)) waiting_.push_front(job);
  cache_.release(job->sequence);
}

void Scheduler::preempt(const JobPtr& job) {
  requeue(job);
  preempted_ = true;
  ++totals_.preemptions;
}

void Scheduler::commit() {
  Drawing& drawing = drawing_.emplace_back();
  drawing.drafts = step_.drafts;
  step_committed_ = true;
  ++totals_.steps;
  for (size_t i = 0; i < step_jobs_.size(); ++i) {
    const JobPtr& job = step_jobs_[i];
    const Row& row = step_.rows[i];
    if (row.draw) drawing.jobs.push_back(job);
    if (step_.drafts > 0) {
      job->unsettled += step_.drafts + 1;
      job->sequence.drafted_length = job->sequence.length;
    } else {
      cache_.advance(job->sequence, job->sequence.length + row.count);
    }
    const Finish finish = job->commit_row(row);
    if (finish == Finish::kError) {
      contain_fault(job);
    } else if (finish != Finish::kNone || row.scores.count > 0) {
      settle(job, finish);
    }
  }
}

const Adjustments& Scheduler::adjustments() {
  adjustments_.edits.clear();
  adjustments_.masks.clear();
  const Drawing& drawing = drawing_.back();
  int32_t draw = drawing.place;
  for (const JobPtr& job : drawing.jobs) {
    const Finish finish = !job || job->ended ? Finish::kNone : job->adjust(draw, adjustments_);
    if (finish != Finish::kNone) settle(job, finish);
    draw += drawing.drafts + 1;
  }
  return adjustments_;
}

void Scheduler::accept(std::vector<Sample> samples) {
  Drawing& drawing = drawing_.front();
  bool goes_on = false;
  for (size_t i = 0; i < drawing.jobs.size(); ++i) {
    const bool has_more = samples[i].verdict == Verdict::kAccepted;
    const JobPtr job = has_more ? drawing.jobs[i] : std::move(drawing.jobs[i]);
    goes_on |= has_more;
    if (!job || job->ended) continue;
    if (drawing.drafts > 0) confirm(*job, drawing, samples[i].verdict);
    const int64_t before = std::ssize(job->tokens());
    const Finish finish = job->accept(std::move(samples[i]));
    if (finish == Finish::kError) contain_fault(job);
    if (std::ssize(job->tokens()) == before) continue;
    ++totals_.generated_tokens;
    if (job->uses_cache()) cache_.extend(job->sequence, job->tokens());
    settle(job, finish);
    if (job->ended || !job->overflows()) continue;
    requeue(job);
    cache_.leave(job->sequence);
    job->shift();
    if (job->uses_cache()) cache_.extend(job->sequence, job->tokens());
  }
  ++drawing.place;
  if (!goes_on) drawing_.pop_front();
}

void Scheduler::contain_fault(const JobPtr& job) {
  // Attention multiplies a later token's value by a weight of 0, which does not hide a NaN. So a
  // fault can spoil the pages before it, and with them a request that shares only those.
  requeue(job);
  cache_.withdraw(job->sequence);
  if (!job->took_from_cache) return settle(job, Finish::kError);
  cache_.leave(job->sequence);
  job->retry_alone();
}

void Scheduler::abort(const std::string& error) {
  if (step_committed_) drawing_.pop_back();
  for (const JobPtr& job : step_jobs_) {
    if (!job->ended) fail_for_memory(job, error);
  }
}

void Scheduler::fail_for_memory(const JobPtr& job, const std::string& error) {
  job->update.error = error;
  job->update.out_of_memory = true;
  settle(job, Finish::kError);
}

void Scheduler::settle(const JobPtr& job, Finish finish) {
  if (!std::exchange(job->has_news, true)) with_news_.push_back(job);
  if (finish == Finish::kNone) return;
  job->update.finish = finish;
  job->ended = true;
  waiting_has_ended_ |= !is_running(*job);
  cache_.release(job->sequence);
  cache_.leave(job->sequence);
  jobs_.erase(job->id());
}

void Scheduler::sweep() {
  std::erase_if(running_, [](const JobPtr& job) { return !is_running(*job); });
  if (std::exchange(waiting_has_ended_, false))
    std::erase_if(waiting_, [](const JobPtr& job) { return job->ended; });
}

std::vector<Update> Scheduler::take_updates() {
  sweep();
  step_jobs_.clear();
  std::vector<Update> updates;
  updates.reserve(with_news_.size());
  for (const JobPtr& job : with_news_) {
    job->has_news = false;
    updates.push_back(std::exchange(job->update, {.request = job->id(),
                                                  .cached_tokens = job->update.cached_tokens,
                                                  .drafted_tokens = job->update.drafted_tokens,
                                                  .accepted_tokens = job->update.accepted_tokens}));
  }
  with_news_.clear();
  return updates;
}

EngineStats Scheduler::stats() const {
  EngineStats stats = totals_;
  stats.running = static_cast<int>(
      std::ranges::count_if(running_, [](const JobPtr& job) { return is_running(*job); }));
  stats.waiting = static_cast<int>(jobs_.size()) - stats.running;
  for (const Pool& pool : cache_.pools().first(limits_.groups.size())) {
    stats.cache_use =
        std::max(stats.cache_use, 1 - static_cast<double>(pool.available()) / pool.size());
  }
  return stats;
}

}  // namespace qmill::engine
