#include "engine/sequences.h"

#include <algorithm>

#include "base/require.h"
#include "ops/sample.h"

namespace qmill::engine {

Sequences::Sequences(const Limits& limits) : limits_(limits), sequences_(limits.sequences) {
  for (int32_t i = 0; i < limits.sequences; ++i) sequences_[i].number = i;
  for (int32_t page = 0; page < limits.pages; ++page) free_pages_.push(page);
}

void Sequences::require_exists(int sequence) const {
  require(sequence >= 0 && sequence < limits_.sequences, "there is no sequence ", sequence,
          ": the model was loaded with ", limits_.sequences);
}

int64_t Sequences::owned_pages(int64_t length) const {
  return std::min<int64_t>(ceil_div(length, kPageTokens), limits_.held_pages);
}

const Sequence& Sequences::at(int sequence) const {
  require_exists(sequence);
  return sequences_[sequence];
}

void Sequences::set_sampling(int sequence, const Sampling& sampling) {
  require_exists(sequence);
  check_sampling(sampling);
  sequences_[sequence].sampling = sampling;
}

void Sequences::truncate(int sequence, int length) {
  require(length >= 0 && length <= at(sequence).length, "cannot truncate sequence ", sequence,
          " to ", length, " tokens: it has ", at(sequence).length);
  require(!limits_.recurrent || length == 0 || length == at(sequence).length,
          "cannot truncate sequence ", sequence, " to ", length,
          " tokens: a recurrent model can only start again from 0");
  std::vector<int32_t>& pages = sequences_[sequence].pages;
  for (int64_t i = owned_pages(length); i < owned_pages(at(sequence).length); ++i) {
    free_pages_.push(pages[i]);
  }
  pages.resize(ceil_div(length, kPageTokens));
  sequences_[sequence].length = length;
}

void Sequences::require_room(std::span<const Input> inputs) const {
  std::vector<bool> named(limits_.sequences);
  int64_t new_pages = 0;
  for (const Input& input : inputs) {
    const Sequence& sequence = at(input.sequence);
    require(!named[input.sequence], "sequence ", input.sequence, " occurs twice in one step");
    named[input.sequence] = true;
    const int64_t length = sequence.length + token_count(input);
    require(length <= limits_.context, length, " tokens do not fit the context of ",
            limits_.context);
    new_pages += owned_pages(length) - owned_pages(sequence.length);
  }
  require(new_pages <= std::ssize(free_pages_), "the KV cache is full: this step needs ", new_pages,
          " more pages of ", kPageTokens, " tokens, and ", free_pages_.size(), " of ",
          limits_.pages, " are free");
}

void Sequences::extend(int sequence, int tokens) {
  Sequence& extended = sequences_[sequence];
  std::vector<int32_t>& pages = extended.pages;
  pages.reserve(limits_.pages_per_sequence());  // After this, nothing can fail.
  extended.length += tokens;
  for (; std::ssize(pages) < owned_pages(extended.length); free_pages_.pop()) {
    pages.push_back(free_pages_.top());
  }
  while (std::ssize(pages) < ceil_div(extended.length, kPageTokens)) {
    pages.push_back(pages[pages.size() - limits_.held_pages]);
  }
}

}  // namespace qmill::engine
