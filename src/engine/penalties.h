#pragma once

#include <cstdint>
#include <deque>
#include <unordered_map>
#include <vector>

#include "args/logits.h"
#include "qmill/engine.h"

namespace qmill::engine {

/// Turns a request's penalties and logit bias into an edit for each token that they concern.
class Penalizer {
 public:
  explicit Penalizer(const Request& request);

  /// Whether it can ever change a logit.
  bool active() const { return counts_answer_ || !tokens_.empty(); }

  void add_to_answer(int32_t token);
  void append_edits(int32_t row, std::vector<LogitEdit>& edits) const;

 private:
  struct Token {
    int64_t in_prompt = 0;  ///< Both count within the window.
    int64_t in_answer = 0;
    float bias = 0;
  };
  struct Occurrence {
    int32_t token;
    int64_t Token::*count;
  };

  void add(Occurrence occurrence);

  Penalties penalties_;
  bool counts_answer_;
  std::unordered_map<int32_t, Token> tokens_;
  std::deque<Occurrence> window_;  ///< Empty if everything counts.
};

}  // namespace qmill::engine
