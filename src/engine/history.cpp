#include "engine/history.h"

#include <utility>

#include "base/require.h"
#include "base/rows.h"

namespace qmill::engine {

History::History(Device device, int sequences)
    : memory_(Buffer::pinned(device, sizeof(int32_t) * kDepth * sequences)),
      table_(TensorView::contiguous(memory_.data(), DType::kI32, device, {kDepth, sequences})),
      latest_(sequences) {
  while (written_.size() < kDepth) written_.emplace_back(device, Event::Timing::kUntimed);
}

void History::make_room() {
  while (in_flight() && steps_ - steps_pending_[received_].number >= kDepth) receive();
}

void History::add(Context& ctx, std::vector<int> sequences) {
  written_[steps_ % kDepth].record(ctx);
  steps_pending_.push_back({std::move(sequences), {}, steps_});
  for (const int sequence : steps_pending_.back().sequences) {
    latest_[sequence] = {.valid = true, .step = steps_};
  }
  ++steps_;
}

void History::receive() {
  Step& step = steps_pending_[received_];
  written_[step.number % kDepth].wait();
  const int32_t* tokens = row_of<int32_t>(table_, step.number % kDepth);
  step.tokens.assign(tokens, tokens + step.sequences.size());
  for (size_t row = 0; row < step.sequences.size(); ++row) {
    Latest& latest = latest_[step.sequences[row]];
    if (latest.step != step.number) continue;
    latest.received = true;
    latest.token = tokens[row];
  }
  ++received_;
}

History::Step History::take() {
  require(!steps_pending_.empty(), "there is no step to collect");
  if (received_ == 0) receive();
  Step step = std::move(steps_pending_.front());
  steps_pending_.pop_front();
  --received_;
  return step;
}

int32_t History::sample_of(int sequence) {
  while (!latest_[sequence].received) receive();
  return latest_[sequence].token;
}

}  // namespace qmill::engine
