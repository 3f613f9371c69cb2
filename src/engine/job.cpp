#include "engine/job.h"

#include <algorithm>
#include <cmath>
#include <exception>
#include <utility>

#include "base/require.h"
#include "ops/sample.h"

namespace qmill::engine {
namespace {

/// Keeps edited logits far inside the range of a float.
constexpr float kMaxPenalty = 1e6F;

void require_within(const char* name, double value, double least, double most) {
  require(value >= least && value <= most, name, " is ", value, ", and must be from ", least,
          " to ", most);
}

}  // namespace

void check_tokens(std::span<const int32_t> tokens, int vocab_size) {
  for (const int32_t token : tokens) {
    require(token >= 0 && token < vocab_size, "token id ", token, " is outside the vocabulary of ",
            vocab_size);
  }
}

void check_request(const Request& request, const ModelInfo& model) {
  const int64_t prompt = std::ssize(request.prompt);
  require(prompt > 0, "the prompt is empty");
  require(prompt <= model.context, "the prompt has ", prompt, " tokens, and the context holds ",
          model.context);
  check_tokens(request.prompt, model.vocab_size);
  check_tokens(request.stop_ids, model.vocab_size);
  require(request.max_tokens.value_or(0) >= 0, "max_tokens must not be negative");
  check_sampling(request.sampling);

  const Penalties& penalties = request.penalties;
  require_within("the repetition penalty", penalties.repetition, 1 / kMaxPenalty, kMaxPenalty);
  require_within("the presence penalty", penalties.presence, -kMaxPenalty, kMaxPenalty);
  require_within("the frequency penalty", penalties.frequency, -kMaxPenalty, kMaxPenalty);
  require(penalties.window >= 0, "the penalties' window must not be negative");
  for (const auto& [token, bias] : request.logit_bias) {
    check_tokens({&token, 1}, model.vocab_size);
    require_within("a logit bias", bias, -INFINITY, kMaxPenalty);
  }

  require(!request.keep || (*request.keep >= 0 && *request.keep <= model.context - 2),
          "cannot keep ", request.keep.value_or(0), " tokens and shift a context of ",
          model.context);
  require_within("logprobs", request.logprobs.value_or(0), 0,
                 std::min(Request::kMaxAlternatives, model.vocab_size));
  require_within("scored_from", request.scored_from, 0, static_cast<double>(prompt - 1));
}

Job::Job(RequestId id, Request request, const ModelInfo& model)
    : update{.request = id},
      id_(id),
      request_(std::move(request)),
      stop_ids_(std::move(request_.stop_ids)),
      context_(model.context),
      vocab_size_(model.vocab_size),
      prompt_tokens_(static_cast<int>(request_.prompt.size())),
      penalizer_(request_),
      tokens_(std::move(request_.prompt)),
      scored_(request_.scored_from) {
  sequence.partition = request_.cache_partition;
  if (!request_.ignore_eos)
    stop_ids_.insert(stop_ids_.end(), model.stop_ids.begin(), model.stop_ids.end());
  std::ranges::sort(stop_ids_);
}

int Job::scored_end() const {
  if (request_.prompt_output == PromptOutput::kNone) return 0;
  return prompt_tokens_ - (request_.prompt_output == PromptOutput::kLogprobs ? 1 : 0);
}

int Job::usable_pages() const {
  if (!uses_cache()) return 0;
  return (scored_ < scored_end() ? scored_ : static_cast<int>(tokens_.size()) - 1) / kPageTokens;
}

int Job::ready_tokens() const {
  if (paused) return 0;
  if (!awaits_sample()) return static_cast<int>(tokens_.size()) - sequence.length;
  const bool draws_again =
      generated_ + samples_in_flight_ < request_.max_tokens.value_or(INT64_MAX);
  return draws_again && sequence.slot != Sequence::kNoSlot && sequence.length < context_ ? 1 : 0;
}

int Job::last_length() const {
  const int64_t draws =
      std::min<int64_t>(request_.max_tokens.value_or(INT64_MAX) - generated_, context_);
  return static_cast<int>(std::min<int64_t>(std::ssize(tokens_) - 1 + draws, context_));
}

int Job::expected_tokens() const {
  constexpr int64_t kShortAnswer = 128;  // An answer that is long already tends to go on longer.
  return static_cast<int>(
      std::min<int64_t>(kShortAnswer + generated_, last_length() - sequence.length));
}

Row Job::plan_row(int count) {
  const int start = sequence.length;
  Row row{.sequence = &sequence,
          .count = count,
          .tokens = awaits_sample() ? nullptr : tokens_.data() + start,
          .alternatives = request_.logprobs};
  if (start + count >= std::ssize(tokens_) && request_.max_tokens != 0) {
    const int64_t unheard = start + count - std::ssize(tokens_);
    row.draw = {request_.sampling, static_cast<int32_t>(generated_ + unheard)};
  }
  if (const int scored = std::min(start + count, scored_end()) - scored_; scored > 0) {
    row.scores = {.first = scored_ - start, .count = scored};
    const auto grown = [](auto& values, size_t more) {
      values.resize(values.size() + more);
      return values.data() + values.size() - more;
    };
    if (request_.prompt_output == PromptOutput::kLogits) {
      row.scores.logits = grown(update.prompt_logits, static_cast<size_t>(scored) * vocab_size_);
    } else {
      row.scores.logprobs = grown(update.prompt_logprobs, scored);
    }
  }
  return row;
}

Finish Job::commit_row(const Row& row) {
  if (row.draw) ++samples_in_flight_;
  const std::span logits =
      std::span(update.prompt_logits)
          .last(row.scores.logits != nullptr ? static_cast<size_t>(row.scores.count) * vocab_size_
                                             : 0);
  const std::span logprobs =
      std::span(update.prompt_logprobs).last(row.scores.logprobs != nullptr ? row.scores.count : 0);
  if (std::ranges::any_of(logits, is_damaged) ||
      std::ranges::any_of(logprobs, is_damaged, &Logprobs::logprob)) {
    update.prompt_logits.resize(update.prompt_logits.size() - logits.size());
    update.prompt_logprobs.resize(update.prompt_logprobs.size() - logprobs.size());
    return fail(concat("the logits ", kNotFinite));
  }
  scored_ += row.scores.count;
  const bool only_scores = request_.max_tokens == 0;
  return only_scores && sequence.length == prompt_tokens_ ? Finish::kLength : Finish::kNone;
}

Finish Job::adjust(int32_t row, Adjustments& adjustments) {
  penalizer_.append_edits(row, adjustments.edits);
  if (!request_.mask) return Finish::kNone;
  if (allowed_.empty()) {
    allowed_.assign(mask_words(vocab_size_), ~0U);
    try {
      request_.mask(generated_ > 0 ? std::optional(tokens_.back()) : std::nullopt, allowed_);
    } catch (const std::exception& error) {
      return fail(error.what());
    } catch (...) {
      if (!std::current_exception()) throw;  // `pthread_exit` is unwinding this thread.
      return fail("the mask threw something other than a std::exception");
    }
    allowed_.back() &= ~0U >> (32 * allowed_.size() - vocab_size_);
    if (std::ranges::count(allowed_, 0U) == std::ssize(allowed_))
      return fail("the mask allows no token");
  }
  adjustments.masks.push_back(row);
  adjustments.masks.insert(adjustments.masks.end(), allowed_.begin(), allowed_.end());
  return Finish::kNone;
}

Finish Job::accept(Sample sample) {
  if (sample.verdict != Verdict::kAccepted) --samples_in_flight_;
  if (discards_samples_) {
    discards_samples_ = awaits_sample();
    return Finish::kNone;
  }
  if (sample.token == kNoToken) {
    return fail(concat(request_.logit_bias.empty() ? "" : "the logit bias forbids every token, or ",
                       "the logits ", kNotFinite));
  }
  ++generated_;
  acceptance.note(sample.verdict);
  allowed_.clear();
  tokens_.push_back(sample.token);
  penalizer_.add_to_answer(sample.token);
  update.tokens.push_back(sample.token);
  if (request_.logprobs) update.logprobs.push_back(std::move(sample.logprobs));
  if (std::ranges::binary_search(stop_ids_, sample.token)) return Finish::kStop;
  if (generated_ == request_.max_tokens) return Finish::kLength;
  return overflows() && !request_.keep ? Finish::kContext : Finish::kNone;
}

void Job::retry_alone() {
  update.error.clear();
  request_.use_cache = took_from_cache = false;
  discards_samples_ = awaits_sample();
}

void Job::shift() {
  const int keep = request_.keep.value_or(0);
  tokens_.erase(tokens_.begin() + keep, tokens_.begin() + keep + (context_ - keep) / 2);
}

Finish Job::fail(std::string error) {
  update.error = std::move(error);
  return Finish::kError;
}

}  // namespace qmill::engine
