#pragma once

#include <condition_variable>
#include <cstdint>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "qmill/engine.h"

namespace qmill {

/// A client's requests, and the updates that it has not received. The engine's mutex guards it.
struct Engine::Mailbox {
  int64_t max_unread = 0;
  std::unordered_set<RequestId> open;  ///< Those whose last update has not been delivered.
  std::condition_variable arrived;

  bool empty() const { return updates_.empty(); }
  bool full() const { return max_unread > 0 && unread_ >= max_unread; }

  /// Adds to the request's unread update, if it has one.
  void deliver(Update update) {
    unread_ += std::ssize(update.tokens) + std::ssize(update.prompt_logits);
    if (update.finish != Finish::kNone) open.erase(update.request);
    const auto [place, is_first] = places_.try_emplace(update.request, updates_.size());
    if (is_first) {
      updates_.push_back(std::move(update));
      return;
    }
    Update& unread = updates_[place->second];
    append(unread.tokens, update.tokens);
    append(unread.logprobs, update.logprobs);
    append(unread.prompt_logprobs, update.prompt_logprobs);
    append(unread.prompt_logits, update.prompt_logits);
    unread.prompt_seconds = update.prompt_seconds;
    unread.answer_seconds = update.answer_seconds;
    unread.drafted_tokens = update.drafted_tokens;
    unread.accepted_tokens = update.accepted_tokens;
    unread.out_of_memory = update.out_of_memory;
    unread.finish = update.finish;
    unread.error = std::move(update.error);
  }

  std::vector<Update> take() {
    unread_ = 0;
    places_.clear();
    return std::exchange(updates_, {});
  }

 private:
  template <class T>
  static void append(std::vector<T>& to, std::vector<T>& from) {
    to.insert(to.end(), std::move_iterator(from.begin()), std::move_iterator(from.end()));
  }

  std::vector<Update> updates_;
  std::unordered_map<RequestId, size_t> places_;
  int64_t unread_ = 0;
};

}  // namespace qmill
