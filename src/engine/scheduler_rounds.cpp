// The part of the scheduler that plans rounds of speculative decoding.
//
// While a round is in flight, only the device knows its rows' lengths. A sequence's `length` is
// then what the host has heard of, and the job's `unsettled` bounds the rest. Pages are reserved by
// the upper bound, and published and freed by the lower.
#include <algorithm>

#include "engine/scheduler.h"

namespace qmill::engine {

int Scheduler::stop_of(const Job& job) const {
  // The state after each whole page is a candidate for a snapshot, so a round must end there.
  const bool snapshots = limits_.snapshots > 0 && job.uses_cache();
  return std::min(job.last_length(),
                  snapshots ? pages_for(job.sequence.length + 1) * kPageTokens : INT32_MAX);
}

int Scheduler::reserve_round() {
  if (std::ssize(running_) > limits_.round_rows()) return 0;
  const auto is_paused = [](const JobPtr& job) { return job->paused; };
  const bool has_place = cache_.has_free_slot() || std::ranges::any_of(running_, is_paused);
  if (has_place && !std::ranges::all_of(waiting_, is_paused)) return 0;

  std::vector<DraftPolicy::Candidate> rows;
  int places = Round::kMaxPlaces;
  for (const JobPtr& job : running_) {
    if (job->paused) continue;
    const int end = job->sequence.length + job->unsettled, room = stop_of(*job) - end;
    if (!job->decodes() || room <= 0) return 0;
    rows.push_back({.acceptance = job->acceptance.rate(),
                    .room = room,
                    .unseen = job->sequence.length - job->sequence.drafted_length,
                    .future = job->expected_tokens()});
    places = std::min(places, limits_.context - end);
  }
  if (rows.empty()) return 0;
  places = std::min(places, limits_.round_places(static_cast<int>(rows.size())));
  const int drafts = policy_.drafts(rows, places - 1);
  const bool reserved =
      drafts > 0 && std::ranges::all_of(running_, [&](const JobPtr& job) {
        return job->paused ||
               cache_.reserve(job->sequence, job->sequence.length + job->unsettled + drafts + 1);
      });
  return reserved ? drafts : 0;
}

void Scheduler::plan_round(int drafts) {
  step_.drafts = drafts;
  for (const JobPtr& job : running_) {
    if (job->paused) continue;
    Row& row = step_.rows.emplace_back(job->plan_row(1));
    row.text = job->tokens();
    row.stop = stop_of(*job);
    step_jobs_.push_back(job);
    step_.adjusted |= job->is_adjusted();
  }
}

void Scheduler::confirm(Job& job, const Drawing& round, Verdict verdict) {
  if (verdict != Verdict::kAccepted) job.unsettled -= round.drafts + 1;
  Sequence& sequence = job.sequence;
  if (sequence.slot == Sequence::kNoSlot) return;  // An earlier sample was a fault.
  if (round.place == 0) {
    job.update.drafted_tokens += round.drafts;
    totals_.drafted_tokens += round.drafts;
    ++totals_.drafted_rows;
  } else {
    ++job.update.accepted_tokens;
    ++totals_.accepted_tokens;
  }
  sequence.drafted_length = sequence.length + 1;
  if (job.uses_cache()) {
    if (const auto snapshot = cache_.plan_snapshot(sequence, sequence.length + 1))
      snapshots_.push_back(*snapshot);
  }
  cache_.advance(sequence, sequence.length + 1);
}

}  // namespace qmill::engine
