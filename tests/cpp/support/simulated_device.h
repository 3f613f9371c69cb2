// Stands in for the executor and the model, so that scheduling and caching are tested alone.
//
// Where a model would keep keys, values or a recurrent state, this keeps a hash of all the tokens
// up to there. A step fails the test if anything that it reads is not what its text implies.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/cache/cache_manager.h"
#include "engine/step.h"

namespace qmill::test {

class SimulatedDevice {
 public:
  static constexpr int kVocab = 50;
  /// It is never drawn. It spoils all tokens of its row, and whatever reads one of those.
  static constexpr int32_t kPoison = kVocab;

  explicit SimulatedDevice(const engine::Limits& limits);

  /// The token that follows `text`.
  static int32_t draw(std::span<const int32_t> text, const engine::Draw& draw);

  /// Also fails the test if the step writes to a page that `cache` shares, or could share.
  std::vector<engine::Sample> run(const engine::Step& step, const engine::CacheManager& cache);

  int64_t computed_tokens() const { return computed_tokens_; }

 private:
  struct Entry {
    uint64_t before = 0;  ///< The hashes of the text up to this token, and through it.
    uint64_t through = 0;
  };

  Entry& entry(const engine::Sequence& sequence, size_t group, int position);
  /// The hash of the sequence's text so far, on which all of its state must agree.
  uint64_t read_past(const engine::Sequence& sequence);

  engine::Limits limits_;
  std::vector<std::vector<Entry>> pages_;  ///< For each group.
  std::vector<uint64_t> states_;
  std::vector<int32_t> latest_;
  int64_t computed_tokens_ = 0;
};

}  // namespace qmill::test
