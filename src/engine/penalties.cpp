#include "engine/penalties.h"

#include <utility>

namespace qmill::engine {

Penalizer::Penalizer(const Request& request)
    : penalties_(request.penalties),
      counts_answer_(penalties_.repetition != 1 || penalties_.presence != 0 ||
                     penalties_.frequency != 0) {
  for (const auto& [token, bias] : request.logit_bias) tokens_[token].bias = bias;
  if (penalties_.repetition == 1) return;
  for (const int32_t token : request.prompt) add({token, &Token::in_prompt});
}

void Penalizer::add_to_answer(int32_t token) {
  if (counts_answer_) add({token, &Token::in_answer});
}

void Penalizer::add(Occurrence occurrence) {
  ++(tokens_[occurrence.token].*occurrence.count);
  if (penalties_.window == 0) return;
  window_.push_back(occurrence);
  if (std::ssize(window_) <= penalties_.window) return;
  const auto [token, count] = window_.front();
  window_.pop_front();
  Token& oldest = tokens_[token];
  --(oldest.*count);
  if (oldest.in_prompt + oldest.in_answer == 0 && oldest.bias == 0) tokens_.erase(token);
}

void Penalizer::append_edits(int32_t row, std::vector<LogitEdit>& edits) const {
  for (const auto& [id, token] : tokens_) {
    LogitEdit& edit = edits.emplace_back(LogitEdit{.row = row, .token = id, .bias = token.bias});
    if (token.in_prompt + token.in_answer > 0) edit.penalty = penalties_.repetition;
    if (token.in_answer > 0) {
      edit.bias -= penalties_.presence + penalties_.frequency * static_cast<float>(token.in_answer);
    }
  }
}

}  // namespace qmill::engine
