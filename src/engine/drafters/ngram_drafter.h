#pragma once

#include "engine/drafters/drafter.h"

namespace qmill::engine {

/// Repeats what followed when the request's own text last ended as it does now.
class NgramDrafter final : public Drafter {
 public:
  int passes(int /*drafts*/) const override { return 1; }
  void propose(models::Runner& run, const Drafting& drafting, int /*place*/) const override {
    run.match_ngrams({drafting.args});
  }
};

}  // namespace qmill::engine
