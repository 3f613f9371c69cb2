#include "plan/attention/prefix_pass.h"

#include <algorithm>
#include <compare>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "plan/attention/decode.h"

namespace qmill::attn {
namespace {

static_assert(PrefixTable::kMaxMembers <= kMaxDecodeTokens);

/// The assumed cost of adding a sequence to a pack, counted in keys read: its queries are prepared
/// twice, and it has a partial result to merge. This keeps sequences that share only a few pages
/// out of packs.
constexpr int kMemberCostKeys = 256;

using Pages = std::span<const int32_t>;

int common_keys(Pages first, Pages second) {
  return static_cast<int>(std::ranges::mismatch(first, second).in1 - first.begin()) * kPageTokens;
}

/// The last pack in the best grouping of a list's first sequences. A single member means that the
/// last sequence is in no pack.
struct LastPack {
  int members = 1;
  int keys = 0;
  int64_t gain = 0;  ///< The keys that the whole grouping saves, less its costs.

  int64_t spared_keys() const { return int64_t{members - 1} * keys; }
};

/// Finds the best groupings by dynamic programming. Entry i is for the first i sequences of
/// `order`, which is sorted by page ids. So sequences that share a prefix are neighbours, and the
/// common prefix of a range is the shortest that two neighbours in it share.
std::vector<LastPack> best_groupings(std::span<const Pages> pages, std::span<const int> order) {
  std::vector<int> with_previous(order.size());
  std::vector<LastPack> best(order.size() + 1);
  for (int end = 1; end <= std::ssize(order); ++end) {
    if (end > 1) with_previous[end - 1] = common_keys(pages[order[end - 2]], pages[order[end - 1]]);
    best[end].gain = best[end - 1].gain;
    int keys = kMaxCount;
    for (int members = 2; members <= std::min(end, PrefixTable::kMaxMembers); ++members) {
      keys = std::min(keys, with_previous[end - members + 1]);
      const int64_t gain = best[end - members].gain + int64_t{members - 1} * keys -
                           int64_t{members} * kMemberCostKeys;
      if (gain > best[end].gain) best[end] = {members, keys, gain};
    }
  }
  return best;
}

}  // namespace

bool may_share_prefixes(const Problem& problem) {
  const Visibility& visibility = problem.visibility;
  return problem.batch.sequences > 1 && !DecodeShape{problem.keys.dim, true}.large() &&
         visibility.behind >= problem.batch.keys.limit - 1 && !visibility.blocks.present &&
         problem.scoring.alibi_slopes == nullptr && problem.scoring.table_count == 0;
}

Problem prefix_pass(Problem problem) {
  Batch& batch = problem.batch;
  const PrefixTable& table = batch.prefixes;
  batch.sequences = table.packs();
  batch.ragged = true;
  batch.queries = {table.row(PrefixTable::kPackStarts), nullptr, table.sequences};
  batch.max_queries = std::min(table.sequences, PrefixTable::kMaxMembers);
  batch.keys.lengths = table.row(PrefixTable::kPackKeys);
  problem.appends = false;
  problem.visibility.ahead = kMaxCount;  // Every member comes after the whole prefix.
  return problem;
}

int64_t pack_prefixes(std::span<const Pages> pages, int32_t* table, int64_t stride) {
  const auto row = [&](PrefixTable::Row which) {
    return std::span(table + which * stride, pages.size());
  };
  std::vector<int> order(pages.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](int first, int second) {
    const Pages a = pages[first], b = pages[second];
    const auto sign =
        std::lexicographical_compare_three_way(a.begin(), a.end(), b.begin(), b.end());
    return sign != 0 ? sign < 0 : first < second;
  });
  const std::vector<LastPack> best = best_groupings(pages, order);

  for (const auto which : {PrefixTable::kPackKeys, PrefixTable::kMembers, PrefixTable::kSharedKeys})
    std::ranges::fill(row(which), 0);
  // Where each pack ends in `order`. Those that save the most reads are kept.
  std::vector<size_t> ends;
  for (size_t end = order.size(); end > 0; end -= best[end].members) {
    if (best[end].members > 1) ends.push_back(end);
  }
  std::ranges::sort(ends, std::greater(),
                    [&](size_t end) { return std::pair(best[end].spared_keys(), end); });
  ends.resize(
      std::min<size_t>(ends.size(), PrefixTable::most_packs(static_cast<int>(pages.size()))));

  int packs = 0;
  int placed = 0;
  int64_t spared = 0;
  for (const size_t end : ends) {
    const LastPack& pack = best[end];
    row(PrefixTable::kPackStarts)[packs] = placed;
    row(PrefixTable::kPackKeys)[packs++] = pack.keys;
    for (const int sequence : std::span(order).subspan(end - pack.members, pack.members)) {
      row(PrefixTable::kMembers)[placed++] = sequence;
      row(PrefixTable::kSharedKeys)[sequence] = pack.keys;
    }
    spared += pack.spared_keys();
  }
  std::ranges::fill(row(PrefixTable::kPackStarts).subspan(packs), placed);
  return spared;
}

}  // namespace qmill::attn
