#include "support/simulated_device.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <optional>

#include "args/sample.h"
#include "support/random.h"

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
    : limits_(limits), states_(limits.sequences + limits.snapshots), latest_(limits.sequences) {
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

uint64_t SimulatedDevice::read_past(const engine::Sequence& sequence) {
  if (sequence.length == 0) return kEmptyText;
  std::optional<uint64_t> past;
  if (limits_.recurrent()) past = states_.at(sequence.slot);
  for (size_t g = 0; g < pages_.size(); ++g) {
    uint64_t hash = past.value_or(entry(sequence, g, sequence.length - 1).through);
    past = hash;
    const int window = limits_.groups[g].window;
    const int first = window == 0 ? 0 : std::max(0, sequence.length - window + 1);
    for (int position = sequence.length - 1; position >= first; --position) {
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

std::vector<engine::Sample> SimulatedDevice::run(const engine::Step& step,
                                                 const engine::CacheManager& cache) {
  for (const auto& [from, to] : step.restores) states_.at(to) = states_.at(from);
  // All rows read before any writes, since a GPU promises no order among them.
  std::vector<uint64_t> hashes;
  for (const engine::Row& row : step.rows) hashes.push_back(read_past(*row.sequence));

  std::vector<engine::Sample> samples;
  int tokens = 0;
  for (size_t r = 0; r < step.rows.size(); ++r) {
    const engine::Row& row = step.rows[r];
    const engine::Sequence& sequence = *row.sequence;
    uint64_t hash = hashes[r];
    if (row.tokens != nullptr && std::count(row.tokens, row.tokens + row.count, kPoison) > 0)
      hash = kSpoiled;
    for (int i = 0; i < row.count; ++i) {
      const int position = sequence.length + i;
      const Entry written{
          hash, extended(hash, row.tokens != nullptr ? row.tokens[i] : latest_.at(sequence.slot))};
      for (size_t g = 0; g < pages_.size(); ++g) {
        const int32_t page = sequence.tables[g].pages.at(position / kPageTokens);
        EXPECT_TRUE(cache.pools()[g].holders(page) == 1 && !cache.pools()[g].is_published(page));
        entry(sequence, g, position) = written;
      }
      hash = written.through;
    }
    states_.at(sequence.slot) = hash;
    if (row.draw) samples.push_back({latest_.at(sequence.slot) = token_after(hash, *row.draw)});
    EXPECT_LE(sequence.length + row.count, limits_.context);
    tokens += row.count;
  }
  EXPECT_LE(tokens, limits_.step_tokens());
  computed_tokens_ += tokens;
  for (const auto& [from, to] : step.snapshots) {
    EXPECT_FALSE(cache.pools().back().is_published(to - limits_.sequences));
    states_.at(to) = states_.at(from);
  }
  return samples;
}

}  // namespace qmill::test
