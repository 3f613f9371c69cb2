#include "support/simulated_device.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <optional>

#include "args/sample.h"

namespace qmill::test {
namespace {

constexpr uint64_t kEmptyText = 1;
constexpr uint64_t kSpoiled = 2;

uint64_t extended(uint64_t hash, int32_t token) {
  return hash == kSpoiled ? hash : Random(hash ^ token).bits();
}

int32_t token_after(uint64_t hash, const engine::Draw& draw) {
  if (hash == kSpoiled) return kNoToken;
  return static_cast<int32_t>(extended(hash + draw.sampling.seed, draw.number) %
                              SimulatedDevice::kVocab);
}

}  // namespace

SimulatedDevice::SimulatedDevice(const engine::Limits& limits)
    : limits_(limits),
      states_(limits.sequences + limits.snapshots),
      latest_(limits.sequences),
      texts_(limits.sequences) {
  for (const engine::PageGroup& group : limits.groups)
    pages_.emplace_back(group.pages * kPageTokens);
}

int32_t SimulatedDevice::draw(std::span<const int32_t> text, const engine::Draw& draw) {
  return token_after(std::accumulate(text.begin(), text.end(), kEmptyText, extended), draw);
}

SimulatedDevice::Entry& SimulatedDevice::entry(const engine::Sequence& sequence, size_t group,
                                               int position) {
  const engine::PageTable& table = sequence.tables.at(group);
  EXPECT_GE(position / kPageTokens, table.first_held);
  return pages_[group].at(table.pages.at(position / kPageTokens) * kPageTokens +
                          position % kPageTokens);
}

uint64_t SimulatedDevice::read_past(const engine::Sequence& sequence, int length) {
  if (length == 0) return kEmptyText;
  std::optional<uint64_t> past;
  if (limits_.recurrent()) past = states_.at(sequence.slot);
  for (size_t g = 0; g < pages_.size(); ++g) {
    uint64_t hash = past.value_or(entry(sequence, g, length - 1).through);
    past = hash;
    const int window = limits_.groups[g].window;
    const int first = window == 0 ? 0 : std::max(0, length - window + 1);
    for (int position = length - 1; position >= first; --position) {
      const Entry& seen = entry(sequence, g, position);
      if (seen.through == kSpoiled || hash == kSpoiled) return kSpoiled;
      if (seen.through != hash)
        ADD_FAILURE() << "another text lies at " << position << " in group " << g;
      hash = seen.before;
    }
    EXPECT_TRUE(first > 0 || hash == kEmptyText);
  }
  return past.value_or(0);
}

uint64_t SimulatedDevice::write(const engine::Sequence& sequence, int position, uint64_t hash,
                                int32_t token, const engine::CacheManager& cache) {
  EXPECT_LT(position, limits_.context);
  for (size_t g = 0; g < pages_.size(); ++g) {
    const int32_t page = sequence.tables[g].pages.at(position / kPageTokens);
    EXPECT_TRUE(cache.pools()[g].holders(page) == 1 && !cache.pools()[g].is_published(page));
    entry(sequence, g, position) = {hash, extended(hash, token)};
  }
  return extended(hash, token);
}

void SimulatedDevice::take_snapshots(std::span<const engine::StateCopy> copies) {
  for (const auto& [from, to] : copies) states_.at(to) = states_.at(from);
}

SimulatedDevice::Samples SimulatedDevice::run_round(const engine::Step& step,
                                                    const engine::CacheManager& cache) {
  const int rows = static_cast<int>(step.rows.size());
  EXPECT_LE(step.drafts + 1, limits_.round_places(rows));
  Samples samples;
  for (int r = 0; r < rows; ++r) {
    const engine::Row& row = step.rows[r];
    const engine::Sequence& sequence = *row.sequence;
    std::vector<int32_t>& text = texts_.at(sequence.slot);
    if (sequence.drafted_length == 0) text.clear();
    const std::span news = row.text.subspan(text.empty() ? 0 : sequence.drafted_length + 1);
    text.insert(text.end(), news.begin(), news.end());
    const int length = static_cast<int>(text.size()) - 1;
    EXPECT_TRUE(row.tokens == nullptr || length == sequence.length);
    EXPECT_LT(length, row.stop);

    uint64_t hash = read_past(sequence, length);
    EXPECT_TRUE(hash == kSpoiled ||
                hash == std::accumulate(text.begin(), text.end() - 1, kEmptyText, extended));
    Verdict verdict = Verdict::kAccepted;
    for (int place = 0; place <= step.drafts; ++place) {
      const bool counts = verdict == Verdict::kAccepted;
      hash = write(sequence, length + place, hash, counts ? text.back() : kVocab + 1, cache);
      if (!counts) continue;
      states_.at(sequence.slot) = hash;
      const int number = row.draw->number + length - sequence.length + place;
      text.push_back(token_after(hash, {row.draw->sampling, number}));
      verdict = random_.count(0, 3) > 0 ? Verdict::kAccepted : Verdict::kRejected;
      if (place == step.drafts || length + place + 1 == row.stop || text.back() == kNoToken)
        verdict = Verdict::kNone;
      if (place == std::ssize(samples)) samples.emplace_back(rows);
      samples[place][r] = {.token = text.back(), .verdict = verdict};
    }
  }
  return samples;
}

SimulatedDevice::Samples SimulatedDevice::run(const engine::Step& step,
                                              const engine::CacheManager& cache) {
  if (step.drafts > 0) return run_round(step, cache);
  for (const auto& [from, to] : step.restores) states_.at(to) = states_.at(from);
  // All rows read before any writes, since a GPU promises no order among them.
  std::vector<uint64_t> hashes;
  for (const engine::Row& row : step.rows)
    hashes.push_back(read_past(*row.sequence, row.sequence->length));

  std::vector<engine::Sample> samples;
  int tokens = 0;
  for (size_t r = 0; r < step.rows.size(); ++r) {
    const engine::Row& row = step.rows[r];
    const engine::Sequence& sequence = *row.sequence;
    uint64_t hash = hashes[r];
    if (row.tokens != nullptr && std::count(row.tokens, row.tokens + row.count, kPoison) > 0)
      hash = kSpoiled;
    for (int i = 0; i < row.count; ++i) {
      const int32_t token = row.tokens != nullptr ? row.tokens[i] : latest_.at(sequence.slot);
      hash = write(sequence, sequence.length + i, hash, token, cache);
    }
    states_.at(sequence.slot) = hash;
    if (row.draw) samples.push_back({latest_.at(sequence.slot) = token_after(hash, *row.draw)});
    tokens += row.count;
  }
  EXPECT_LE(tokens, limits_.step_tokens());
  computed_tokens_ += tokens;
  for (const auto& [from, to] : step.snapshots)
    EXPECT_FALSE(cache.pools().back().is_published(to - limits_.sequences));
  take_snapshots(step.snapshots);
  return {samples};
}

}  // namespace qmill::test
