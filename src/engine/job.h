#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "engine/cache/sequence.h"
#include "engine/drafters/draft_length.h"
#include "engine/penalties.h"
#include "engine/step.h"
#include "qmill/engine.h"

namespace qmill::engine {

/// Throws `InvalidArgument` unless the model can run `request`.
void check_request(const Request& request, const ModelInfo& model);
void check_tokens(std::span<const int32_t> tokens, int vocab_size);

/// A request with its progress. It knows what it needs next and when it ends, and nothing of other
/// requests.
class Job {
 public:
  Job(RequestId id, Request request, const ModelInfo& model);

  RequestId id() const { return id_; }
  bool uses_cache() const { return request_.use_cache; }
  /// The prompt and the answer so far, less what context shifts have dropped.
  std::span<const int32_t> tokens() const { return tokens_; }
  /// The most pages that it could take from the cache. It must compute its last token, and those
  /// that it scores.
  int usable_pages() const;

  /// The tokens that a step could compute now. One that is still on the device counts.
  int ready_tokens() const;
  bool awaits_sample() const { return samples_in_flight_ > 0; }
  /// Whether its answer has begun, and a step could bring just its latest token.
  bool decodes() const { return generated_ + samples_in_flight_ > 0 && ready_tokens() == 1; }
  /// Its sequence's length when it draws its last token, or fills the context.
  int last_length() const;
  /// A guess at the tokens that it will draw yet.
  int expected_tokens() const;
  /// Whether its draws need `adjust`.
  bool is_adjusted() const { return penalizer_.active() || request_.mask; }

  /// Its part in a step that computes `count` of the ready tokens.
  Row plan_row(int count);
  /// Each of these returns how the request ends, if it does. With `kError` from `commit_row` or
  /// `accept`, its logits were not finite, and it has kept nothing of them.
  Finish commit_row(const Row& row);
  Finish adjust(int32_t row, Adjustments& adjustments);
  Finish accept(Sample sample);

  /// Takes back that error, to compute everything again without the prefix cache.
  void retry_alone();

  bool overflows() const { return std::ssize(tokens_) > context_; }
  /// Drops the older half of the tokens that it need not keep.
  void shift();

  Sequence sequence;
  Update update;  ///< What its client has not been told.
  Acceptance acceptance;
  int unsettled = 0;  ///< The places of its rounds in flight.
  bool paused = false;
  bool started = false;
  bool took_from_cache = false;
  bool has_news = false;
  bool ended = false;

 private:
  /// The position after the last whose prediction is wanted for the prompt's output.
  int scored_end() const;
  Finish fail(std::string error);

  RequestId id_;
  Request request_;
  std::vector<int32_t> stop_ids_;  ///< Sorted.
  int context_;
  int vocab_size_;
  int prompt_tokens_;
  Penalizer penalizer_;
  std::vector<int32_t> tokens_;
  int scored_;  ///< The next position to score.
  int64_t generated_ = 0;
  int samples_in_flight_ = 0;      ///< A round counts as one.
  bool discards_samples_ = false;  ///< Those in flight were enqueued before a retry.
  std::vector<uint32_t> allowed_;  ///< The next draw's mask, once it is known.
};

}  // namespace qmill::engine
