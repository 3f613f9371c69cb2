#include "qmill/model.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "base/require.h"
#include "engine/cache/cache_manager.h"
#include "engine/job.h"
#include "engine/loaded_model.h"

namespace qmill {
namespace {

/// The positions that an input takes. One without tokens brings its sequence's sample.
int64_t token_count(const Input& input) {
  return input.tokens.empty() ? 1 : std::ssize(input.tokens);
}

}  // namespace

/// Checks each call, and cuts it into steps for the executor.
class Model::Steps {
 public:
  Steps(const io::Checkpoint& checkpoint, const ModelOptions& options)
      : model_(checkpoint, options, engine::Driver::kCaller),
        cache_(model_.limits()),
        texts_(model_.limits().sequences) {
    for (Text& text : texts_) cache_.attach(text.sequence);
  }

  const ModelInfo& info() const { return model_.info(); }
  int length(int sequence) { return at(sequence).sequence.length; }
  int pending() const { return static_cast<int>(pending_.size()); }

  void set_sampling(int sequence, const Sampling& sampling) {
    Text& text = at(sequence);
    check_sampling(sampling);
    text.sampling = sampling;
  }

  void truncate(int sequence, int kept) {
    const int held = length(sequence);
    require(kept >= 0 && kept <= held, "cannot truncate sequence ", sequence, " to ", kept,
            " tokens: it has ", held);
    if (kept == held) return;
    require(!info().recurrent || kept == 0, "cannot truncate sequence ", sequence, " to ", kept,
            " tokens: a recurrent model can only start again from 0");
    cut(at(sequence), kept);
  }

  void discard(int sequence, int first, int count) {
    Text& text = at(sequence);
    const int held = text.sequence.length;
    require(!info().recurrent, "a recurrent model cannot discard tokens");
    require(first >= 0 && count >= 0 && first <= held - count, "cannot discard ", count,
            " tokens from ", first, " on: sequence ", sequence, " has ", held);
    if (count == 0) return;
    try {
      model_.executor().state().shift(text.sequence, first, count);
    } catch (...) {
      cut(text, first);  // The later tokens may have moved in some layers alone.
      throw;
    }
    cache_.truncate(text.sequence, held - count);
    text.discarded += count;
  }

  void submit(std::span<const Input> inputs) {
    check(inputs);
    const auto call = std::make_shared<Call>();
    call->tokens.reserve(inputs.size());
    for (const Input& input : inputs) call->sequences.push_back(input.sequence);
    run_or_undo(inputs, [&] {
      run(inputs, call, [&](engine::Row& row, const Text& text, bool is_last) {
        const int64_t position = text.discarded + text.sequence.length + row.count;
        if (is_last) row.draw = {text.sampling, static_cast<int32_t>(position)};
      });
      pending_.push_back(call);
    });
    for (const Input& input : inputs) at(input.sequence).has_sample = true;
  }

  std::vector<int32_t> collect() {
    require(!pending_.empty(), "there is no step to collect");
    const std::shared_ptr<Call> call = pending_.front();
    while (call->tokens.size() < call->sequences.size()) receive();
    pending_.pop_front();
    for (size_t i = 0; i < call->tokens.size(); ++i) {
      require<Error>(call->tokens[i] != kNoToken, "the logits of sequence ", call->sequences[i],
                     " ", engine::kNotFinite);
    }
    return std::move(call->tokens);
  }

  void logits(std::span<const Input> inputs, LogitRows rows, std::span<float> out) {
    check(inputs);
    int64_t count = 0;
    for (const Input& input : inputs) count += rows == LogitRows::kAll ? token_count(input) : 1;
    require(std::ssize(out) == count * info().vocab_size, "logits: out has ", out.size(),
            " values, and must have ", count, " rows of ", info().vocab_size);
    run_or_undo(inputs, [&] {
      float* next = out.data();
      run(inputs, nullptr, [&](engine::Row& row, const Text&, bool is_last) {
        const int scored = rows == LogitRows::kAll ? row.count : static_cast<int>(is_last);
        row.scores = {.first = row.count - scored, .count = scored, .logits = next};
        next += int64_t{scored} * info().vocab_size;
      });
      require<Error>(std::ranges::none_of(out, engine::is_damaged), "the logits ",
                     engine::kNotFinite);
    });
    for (const Input& input : inputs) at(input.sequence).has_sample = false;
  }

 private:
  struct Text {
    engine::Sequence sequence;
    Sampling sampling;
    int64_t discarded = 0;    ///< They still count in the numbers of its draws.
    bool has_sample = false;  ///< Whether the last thing that happened to it is a draw.
  };

  /// A `submit`, with the tokens that have arrived for it.
  struct Call {
    std::vector<int> sequences;
    std::vector<int32_t> tokens;
  };

  Text& at(int sequence) {
    require(sequence >= 0 && sequence < std::ssize(texts_), "there is no sequence ", sequence,
            ": the model was loaded with ", texts_.size());
    return texts_[sequence];
  }

  void cut(Text& text, int kept) {
    cache_.truncate(text.sequence, kept);
    text.has_sample = false;
    if (kept == 0) text.discarded = 0;
  }

  void check(std::span<const Input> inputs) {
    require(!inputs.empty(), "a step needs at least one input");
    std::vector<bool> named(texts_.size());
    int64_t new_pages = 0;
    for (const Input& input : inputs) {
      const Text& text = at(input.sequence);
      require(!named[input.sequence], "sequence ", input.sequence, " occurs twice in one step");
      named[input.sequence] = true;
      const int64_t end = text.sequence.length + token_count(input);
      require(end <= info().context, end, " tokens do not fit the context of ", info().context);
      new_pages += engine::pages_for(end) - engine::pages_for(text.sequence.length);
      require(!input.tokens.empty() || text.has_sample, "sequence ", input.sequence,
              " was given no tokens, and has no sample to continue from");
      engine::check_tokens(input.tokens, info().vocab_size);
    }
    // Groups with a window are sized for any step that this lets through.
    const std::vector<engine::PageGroup>& groups = model_.limits().groups;
    if (groups.empty() || groups[0].window > 0) return;
    const engine::Pool& pool = cache_.pools()[0];
    require(new_pages <= pool.available(), "the KV cache is full: this step needs ", new_pages,
            " more pages of ", kPageTokens, " tokens, and ", pool.available(), " of ", pool.size(),
            " are free");
  }

  /// If `step` fails, as for want of memory, no sequence counts a token that may not have run.
  template <class Step>
  void run_or_undo(std::span<const Input> inputs, const Step& step) {
    std::vector<int> lengths;
    for (const Input& input : inputs) lengths.push_back(length(input.sequence));
    try {
      step();
    } catch (...) {
      for (size_t i = 0; i < inputs.size(); ++i)
        cut(at(inputs[i].sequence), info().recurrent ? 0 : lengths[i]);
      throw;
    }
  }

  /// Appends the inputs, a chunk at a time. `want(row, text, is_last)` says what each row is for.
  template <class Want>
  void run(std::span<const Input> inputs, const std::shared_ptr<Call>& call, const Want& want) {
    const bool decodes =
        std::ranges::all_of(inputs, [](const Input& input) { return token_count(input) == 1; });
    const int budget = decodes ? model_.limits().step_tokens() : info().chunk;
    engine::Step step;
    int tokens = 0;
    for (const Input& input : inputs) {
      Text& text = at(input.sequence);
      for (int done = 0, total = static_cast<int>(token_count(input)); done < total;) {
        engine::Row& row = step.rows.emplace_back(
            engine::Row{.sequence = &text.sequence,
                        .count = std::min(total - done, budget - tokens),
                        .tokens = input.tokens.empty() ? nullptr : &input.tokens[done]});
        require<Error>(cache_.reserve(text.sequence, text.sequence.length + row.count),
                       "the KV cache is full");
        done += row.count;
        tokens += row.count;
        want(row, text, done == total);
        if (tokens < budget) continue;
        start(std::exchange(step, {}), call);
        tokens = 0;
      }
    }
    if (tokens > 0) start(step, call);
  }

  void start(const engine::Step& step, const std::shared_ptr<Call>& call) {
    if (model_.executor().in_flight() == engine::kTurns) receive();
    in_flight_.push_back(call);
    try {
      model_.executor().start(step);
    } catch (...) {
      in_flight_.pop_back();
      throw;
    }
    for (const engine::Row& row : step.rows) {
      cache_.advance(texts_[row.sequence->slot].sequence, row.sequence->length + row.count);
    }
  }

  /// Waits for the executor's oldest step.
  void receive() {
    for (const engine::Sample& sample : model_.executor().collect())
      in_flight_.front()->tokens.push_back(sample.token);
    in_flight_.pop_front();
  }

  engine::LoadedModel model_;
  engine::CacheManager cache_;
  std::vector<Text> texts_;  ///< Each has the slot of its number.
  std::deque<std::shared_ptr<Call>> pending_;
  std::deque<std::shared_ptr<Call>> in_flight_;  ///< Whom each of the executor's steps serves.
};

Model::Model(const std::filesystem::path& path, const ModelOptions& options)
    : steps_(std::make_unique<Steps>(io::open_checkpoint(path), options)) {}
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

const ModelInfo& Model::info() const { return steps_->info(); }
int Model::length(int sequence) const { return steps_->length(sequence); }
void Model::truncate(int sequence, int length) { steps_->truncate(sequence, length); }
void Model::discard(int sequence, int first, int count) { steps_->discard(sequence, first, count); }
void Model::submit(std::span<const Input> inputs) { steps_->submit(inputs); }
int Model::pending() const { return steps_->pending(); }
std::vector<int32_t> Model::collect() { return steps_->collect(); }

void Model::set_sampling(int sequence, const Sampling& sampling) {
  steps_->set_sampling(sequence, sampling);
}

void Model::logits(std::span<const Input> inputs, LogitRows rows, std::span<float> out) {
  steps_->logits(inputs, rows, out);
}

}  // namespace qmill
