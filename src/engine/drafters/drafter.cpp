#include "engine/drafters/drafter.h"

namespace qmill::engine {

std::vector<models::BlockState> Drafting::states_at(int place) const {
  std::vector<models::BlockState> moved = states;
  for (models::BlockState& state : moved)
    state.paged_batch.lengths = list(args.round->place_lengths[place], args.rows);
  return moved;
}

void Drafting::draw(models::Runner& run, int place, const TensorView& logits) const {
  constexpr int64_t kRowWords = sizeof(RoundRow) / sizeof(int32_t);
  const TensorView rows =
      TensorView::contiguous(args.round->rows, DType::kI32, logits.device, {args.rows, kRowWords});
  run.sample({.logits = logits,
              .settings = rows.slice(1, 0, kSamplingWords),
              .draws = list(args.round->place_draws[place], args.rows),
              .tokens = ids_at(place + 1)});
}

}  // namespace qmill::engine
