#pragma once

#include <cstdint>
#include <functional>
#include <queue>
#include <span>
#include <vector>

#include "engine/limits.h"
#include "qmill/model.h"

namespace qmill::engine {

struct Sequence {
  int32_t number = 0;
  int length = 0;
  /// Just enough for `length` tokens. It owns the first `Limits::held_pages`, which then repeat.
  std::vector<int32_t> pages;
  Sampling sampling;
};

/// The host's record of every sequence and of the cache's pages.
class Sequences {
 public:
  explicit Sequences(const Limits& limits);

  /// These throw `InvalidArgument` for a sequence that does not exist.
  const Sequence& at(int sequence) const;
  void set_sampling(int sequence, const Sampling& sampling);
  void truncate(int sequence, int length);

  /// Throws `InvalidArgument` unless the inputs name distinct sequences and all fit.
  void require_room(std::span<const Input> inputs) const;
  /// Gives a sequence `tokens` more positions, for which there must be room.
  void extend(int sequence, int tokens);

 private:
  void require_exists(int sequence) const;
  /// The pages that a sequence of `length` tokens owns.
  int64_t owned_pages(int64_t length) const;

  Limits limits_;
  std::vector<Sequence> sequences_;
  /// Lowest first, so that the CPU reuses memory that it has touched.
  std::priority_queue<int32_t, std::vector<int32_t>, std::greater<>> free_pages_;
};

/// The positions that an input takes. One without tokens brings its sequence's sample.
inline int64_t token_count(const Input& input) {
  return input.tokens.empty() ? 1 : std::ssize(input.tokens);
}

}  // namespace qmill::engine
