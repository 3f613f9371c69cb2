#pragma once

#include <span>
#include <vector>

#include "args/round.h"
#include "engine/step.h"
#include "models/blocks/block.h"

namespace qmill::engine {

/// What a drafter has to work with in a round.
struct Drafting {
  RoundArgs args;  ///< With the most places that a round of these rows can have.
  /// Those that the drafter declared, as for a step in which each row brings one token.
  std::vector<models::BlockState> states;
  TensorView hidden;  ///< f32 [rows, the target's hidden], which lasts from one pass to the next.

  /// i32 [count], from one of the round's tables.
  TensorView list(int32_t* table, int64_t count) const {
    return TensorView::contiguous(table, DType::kI32, args.texts.device, {count});
  }
  TensorView ids_at(int place) const { return list(args.round->place_ids[place], args.rows); }
  /// `states`, for a pass whose last token is at `place`.
  std::vector<models::BlockState> states_at(int place) const;
  /// Drafts the token after `place` from f32 [rows, any] logits. It takes the same settings and
  /// the same noise as the target's draw, so the two agree as far as their logits do.
  void draw(models::Runner& run, int place, const TensorView& logits) const;
};

/// Guesses the tokens that the target model will draw. A bad guess costs only time.
///
/// One that needs the target's hidden states must `follow` every step. Any other leaves steps
/// without drafts alone, and can `catch_up` when a round needs it.
class Drafter {
 public:
  virtual ~Drafter() = default;

  /// What it keeps of each sequence. The cache shares, evicts and restores that with the target's.
  virtual std::vector<models::StateSpec> states(KvType /*kv_type*/) const { return {}; }

  /// Called in every step, with the ids and the last residual of the target's tokens.
  virtual void follow(models::Runner& /*run*/, std::span<const models::BlockState> /*states*/,
                      const TensorView& /*ids*/, const TensorView& /*residual*/) const {}
  /// Called before a round for each of its rows, and never captured in a graph.
  virtual void catch_up(models::Runner& /*run*/, const Drafting& /*drafting*/, int /*index*/,
                        const Row& /*row*/) {}

  /// How often `propose` must be called for so many drafts.
  virtual int passes(int drafts) const { return drafts; }
  /// Writes the round's `place_ids` for the place after `place`. It calls ops and nothing else.
  virtual void propose(models::Runner& run, const Drafting& drafting, int place) const = 0;

  /// Makes a measuring `run` see the largest work that `catch_up` does.
  virtual void measure_catching_up(models::Runner& /*run*/, const Drafting& /*drafting*/) const {}
};

}  // namespace qmill::engine
