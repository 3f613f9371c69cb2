// How many tokens a round drafts. It follows counts and a model of the costs, and no clock, so the
// same requests take the same steps every time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "args/round.h"

namespace qmill::models {
struct DecoderConfig;
}

namespace qmill::engine {

/// Estimates the chance that a request's next draft is accepted.
///
/// Evidence fades with each token, and the estimate then returns to a hopeful prior. So a request
/// that has stopped drafting tries again, and the more seldom, the more a try costs.
class Acceptance {
 public:
  /// Called for each token of the answer.
  void note(Verdict verdict);
  double rate() const;

 private:
  double hits_ = 0;
  double misses_ = 0;
  int misses_in_a_row_ = 0;
};

/// The costs are shares of the time of a step with one token.
struct DraftPolicy {
  struct Candidate {
    double acceptance = 0;
    int room = 0;    ///< The most tokens that a round can give this row.
    int unseen = 0;  ///< Its tokens that have not been in a round, nor before one.
    int future = 1;  ///< The tokens that it is expected to draw yet.
  };

  double token_cost = 0;     ///< Of each further token in a step.
  double draft_cost = 0;     ///< Of making one draft for each row.
  double round_cost = 0;     ///< Of all else that a round adds.
  double catch_up_cost = 0;  ///< Of showing the drafter a token that it has not seen.
  bool fixed = false;        ///< Whether it always drafts the most.

  /// The number of drafts, up to `most`, that promises the most tokens for their time.
  int drafts(std::span<const Candidate> rows, int most) const;
};

/// What decides the time of a model's step.
struct Workload {
  const models::DecoderConfig& config;
  double bytes_per_parameter = 0;
  bool catches_up = false;  ///< For a drafter: whether it runs on the tokens that it has not seen.
};

/// `drafter` is null for one that runs no model.
DraftPolicy policy_for(Device device, const Workload& target, const Workload* drafter);

}  // namespace qmill::engine
