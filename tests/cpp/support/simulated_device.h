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
#include "support/random.h"

namespace qmill::test {

class SimulatedDevice {
 public:
  static constexpr int kVocab = 50;
  /// It is never drawn. It spoils all tokens of its row, and whatever reads one of those.
  static constexpr int32_t kPoison = kVocab;

  explicit SimulatedDevice(const engine::Limits& limits);

  /// The token that follows `text`.
  static int32_t draw(std::span<const int32_t> text, const engine::Draw& draw);

  /// For each place that a row reaches, a sample for each row. A step without drafts has one place.
  using Samples = std::vector<std::vector<engine::Sample>>;

  /// Also fails the test if the step writes to a page that `cache` shares, or could share. It makes
  /// three drafts in four right.
  Samples run(const engine::Step& step, const engine::CacheManager& cache);
  void take_snapshots(std::span<const engine::StateCopy> copies);

  int64_t computed_tokens() const { return computed_tokens_; }

 private:
  struct Entry {
    uint64_t before = 0;  ///< The hashes of the text up to this token, and through it.
    uint64_t through = 0;
  };

  Entry& entry(const engine::Sequence& sequence, size_t group, int position);
  /// The hash of the sequence's first `length` tokens, on which all of its state must agree.
  uint64_t read_past(const engine::Sequence& sequence, int length);
  /// Caches a token after the text `hash`, and returns the hash of both.
  uint64_t write(const engine::Sequence& sequence, int position, uint64_t hash, int32_t token,
                 const engine::CacheManager& cache);
  Samples run_round(const engine::Step& step, const engine::CacheManager& cache);

  engine::Limits limits_;
  std::vector<std::vector<Entry>> pages_;  ///< For each group.
  std::vector<uint64_t> states_;
  std::vector<int32_t> latest_;
  std::vector<std::vector<int32_t>> texts_;  ///< For each slot, as its rounds know it.
  Random random_{1};
  int64_t computed_tokens_ = 0;
};

}  // namespace qmill::test
