#pragma once

#include <utility>

#include "engine/drafters/drafter.h"
#include "models/mtp.h"

namespace qmill::engine {

/// Drafts with the target's own multi-token prediction layer.
class MtpDrafter final : public Drafter {
 public:
  explicit MtpDrafter(models::MtpLayer layer) : layer_(std::move(layer)) {}

  std::vector<models::StateSpec> states(KvType kv_type) const override {
    return layer_.states(kv_type);
  }

  /// After a round, this replaces what `propose` cached from its guesses of the hidden states.
  void follow(models::Runner& run, std::span<const models::BlockState> states,
              const TensorView& ids, const TensorView& residual) const override {
    layer_.follow(run, states, ids, residual);
  }

  void propose(models::Runner& run, const Drafting& drafting, int place) const override {
    const models::Arena::Scope scope(run.scratch());
    const TensorView logits =
        run.scratch().tensor(DType::kF32, {drafting.args.rows, layer_.config().vocab});
    if (place == 0) layer_.recall(run, drafting.states, drafting.hidden);
    layer_.predict(run, drafting.states_at(place), drafting.ids_at(place), drafting.hidden, logits);
    drafting.draw(run, place, logits);
  }

 private:
  models::MtpLayer layer_;
};

}  // namespace qmill::engine
