#include "engine/cache/cache_manager.h"

#include <algorithm>
#include <utility>

namespace qmill::engine {
namespace {

constexpr int kLeastCoarsePages = 8;

int whole_pages(size_t tokens) { return static_cast<int>(tokens / kPageTokens); }

/// Later prompts mostly differ from an earlier one near its end. So its last whole page is a likely
/// start, and so is its last multiple of this many pages. A snapshot ends a step, and each further
/// step reads the weights again, so a recurrent model waits for a whole chunk.
int coarse_pages(const Limits& limits) {
  return std::max(limits.recurrent() ? whole_pages(limits.chunk) : 0, int{kLeastCoarsePages});
}

}  // namespace

CacheManager::CacheManager(const Limits& limits)
    : limits_(limits), tree_(limits.groups.size() + 1) {
  for (const PageGroup& group : limits.groups)
    pools_.emplace_back(tree_, pools_.size(), group.pages);
  pools_.emplace_back(tree_, pools_.size(), limits.snapshots);
  for (int slot = limits.sequences; slot-- > 0;) free_slots_.push_back(slot);
}

void CacheManager::enter(Sequence& sequence, std::span<const int32_t> prompt, int usable_pages) {
  extend(sequence, prompt);
  const std::span prefixes(sequence.prefixes);
  const auto mark_likely = [&](int64_t pages) {
    if (pages > 0) prefixes[pages - 1]->likely_start = true;
  };
  // This sequence refers to a prefix at most twice: itself, and through the next page's prefix.
  int known_to_others = usable_pages;
  while (known_to_others > 0 && prefixes[known_to_others - 1]->references <=
                                    (known_to_others < std::ssize(prefixes) ? 2 : 1)) {
    --known_to_others;
  }
  const int last = whole_pages(prompt.size() - 1);
  mark_likely(known_to_others);
  mark_likely(last - last % coarse_pages(limits_));
  mark_likely(last);
}

void CacheManager::extend(Sequence& sequence, std::span<const int32_t> tokens) {
  std::vector<Prefix*>& prefixes = sequence.prefixes;
  while (std::ssize(prefixes) < whole_pages(tokens.size())) {
    const auto page = tokens.subspan(prefixes.size() * kPageTokens).first<kPageTokens>();
    prefixes.push_back(
        tree_.extend(prefixes.empty() ? nullptr : prefixes.back(), page, sequence.partition));
    publish_pages(sequence);
  }
}

void CacheManager::withdraw(const Sequence& sequence) {
  for (Prefix* prefix : sequence.prefixes) {
    for (Pool& pool : pools_) pool.withdraw(*prefix);
  }
}

void CacheManager::leave(Sequence& sequence) {
  for (Prefix* prefix : std::exchange(sequence.prefixes, {})) tree_.release(prefix);
}

int CacheManager::cached_pages(const Sequence& sequence, int usable_pages) const {
  std::vector<int> unbroken_from(limits_.groups.size());  // The pages from there on are all cached.
  int best = 0;
  for (int pages = 1; pages <= usable_pages; ++pages) {
    const Prefix& prefix = *sequence.prefixes[pages - 1];
    bool complete = !limits_.recurrent() || snapshots().find(prefix) != kNoUnit;
    for (size_t g = 0; g < limits_.groups.size(); ++g) {
      if (pools_[g].find(prefix) == kNoUnit) unbroken_from[g] = pages;
      complete &= unbroken_from[g] <= limits_.groups[g].first_page(pages * kPageTokens);
    }
    if (complete) best = pages;
  }
  return best;
}

std::optional<StateCopy> CacheManager::attach(Sequence& sequence, int pages) {
  sequence.tables.resize(limits_.groups.size());
  sequence.length = pages * kPageTokens;
  sequence.published_pages = pages;
  sequence.drafted_length = 0;
  for (size_t g = 0; g < limits_.groups.size(); ++g) {
    PageTable& table = sequence.tables[g];
    table.first_held = limits_.groups[g].first_page(sequence.length);
    table.pages.assign(pages, kNoUnit);
    for (int page = table.first_held; page < pages; ++page) {
      table.pages[page] = pools_[g].find(*sequence.prefixes[page]);
      pools_[g].share(table.pages[page]);
    }
  }
  sequence.slot = free_slots_.back();
  free_slots_.pop_back();
  if (pages == 0 || !limits_.recurrent()) return {};
  const int32_t snapshot = snapshots().find(*sequence.prefixes[pages - 1]);
  snapshots().share(snapshot);  // This marks it as recently used.
  snapshots().release(snapshot);
  return StateCopy{limits_.sequences + snapshot, sequence.slot};
}

void CacheManager::release(Sequence& sequence) {
  if (sequence.slot == Sequence::kNoSlot) return;
  sequence.published_pages = 0;  // Some may have had a twin that has gone since.
  publish_pages(sequence);
  publish_snapshot(sequence);
  truncate(sequence, 0);
  free_slots_.push_back(std::exchange(sequence.slot, Sequence::kNoSlot));
}

bool CacheManager::has_room(const Sequence& sequence, int length) const {
  for (size_t g = 0; g < limits_.groups.size(); ++g) {
    const PageTable& table = sequence.tables[g];
    const int most_held = std::min(pages_for(length) - table.first_held,
                                   limits_.held_pages(limits_.groups[g].window, limits_.chunk));
    if (most_held - (std::ssize(table.pages) - table.first_held) > pools_[g].available())
      return false;
  }
  return true;
}

bool CacheManager::reserve(Sequence& sequence, int length) {
  const int pages = pages_for(length);
  for (size_t g = 0; g < limits_.groups.size(); ++g) {
    if (pages - std::ssize(sequence.tables[g].pages) > pools_[g].available()) return false;
  }
  for (size_t g = 0; g < limits_.groups.size(); ++g) {
    std::vector<int32_t>& table = sequence.tables[g].pages;
    while (std::ssize(table) < pages) {
      int32_t& entry = table.emplace_back();  // First, so that a failure here loses no page.
      entry = pools_[g].take();
    }
  }
  return true;
}

bool CacheManager::lacks_wanted_snapshot(const Prefix& prefix) const {
  return prefix.likely_start && snapshots().find(prefix) == kNoUnit;
}

bool CacheManager::serves_likely_start(const Sequence& sequence, const PageGroup& group,
                                       int page) const {
  for (int pages = page + 1;
       pages <= std::ssize(sequence.prefixes) && group.first_page(pages * kPageTokens) <= page;
       ++pages) {
    if (sequence.prefixes[pages - 1]->likely_start) return true;
  }
  return false;
}

int CacheManager::next_stop(const Sequence& sequence, int length) const {
  if (limits_.snapshots == 0) return length;
  const int end = std::min(whole_pages(length), static_cast<int>(sequence.prefixes.size()));
  for (int page = whole_pages(sequence.length); page < end; ++page) {
    if (lacks_wanted_snapshot(*sequence.prefixes[page])) return (page + 1) * kPageTokens;
  }
  return length;
}

std::optional<StateCopy> CacheManager::plan_snapshot(Sequence& sequence, int length) {
  if (length % kPageTokens != 0) return {};
  // A snapshot that nobody has asked for is overwritten at each page, and published at the end.
  if (sequence.snapshot == kNoUnit) {
    if (snapshots().available() == 0) return {};
    sequence.snapshot = snapshots().take();
  }
  sequence.snapshot_pages = whole_pages(length);
  return StateCopy{sequence.slot, limits_.sequences + sequence.snapshot};
}

void CacheManager::advance(Sequence& sequence, int length) {
  sequence.length = length;
  publish_pages(sequence);
  if (sequence.snapshot != kNoUnit && sequence.snapshot_pages <= std::ssize(sequence.prefixes) &&
      sequence.prefixes[sequence.snapshot_pages - 1]->likely_start) {
    publish_snapshot(sequence);
  }
  for (size_t g = 0; g < limits_.groups.size(); ++g) {
    PageTable& table = sequence.tables[g];
    for (; table.first_held < limits_.groups[g].first_page(length); ++table.first_held) {
      pools_[g].release(table.pages[table.first_held],
                        !serves_likely_start(sequence, limits_.groups[g], table.first_held));
    }
  }
}

void CacheManager::truncate(Sequence& sequence, int length) {
  for (size_t g = 0; g < limits_.groups.size(); ++g) {
    PageTable& table = sequence.tables[g];
    // The last page goes first, and so is evicted before those that it depends on.
    for (; std::ssize(table.pages) > pages_for(length); table.pages.pop_back()) {
      if (std::ssize(table.pages) > table.first_held) pools_[g].release(table.pages.back());
    }
    table.first_held = std::min(table.first_held, pages_for(length));
  }
  sequence.length = length;
}

void CacheManager::publish_pages(Sequence& sequence) {
  const int end =
      std::min(whole_pages(sequence.length), static_cast<int>(sequence.prefixes.size()));
  for (int& page = sequence.published_pages; page < end; ++page) {
    for (size_t g = 0; g < limits_.groups.size(); ++g) {
      const PageTable& table = sequence.tables[g];
      if (page >= table.first_held) pools_[g].publish(table.pages[page], *sequence.prefixes[page]);
    }
  }
}

void CacheManager::publish_snapshot(Sequence& sequence) {
  if (sequence.snapshot == kNoUnit) return;
  // The step that was to write it may have failed, and its last token may never have arrived.
  const int pages = sequence.snapshot_pages;
  if (pages <= whole_pages(sequence.length) && pages <= std::ssize(sequence.prefixes)) {
    snapshots().publish(sequence.snapshot, *sequence.prefixes[pages - 1]);
  }
  snapshots().release(std::exchange(sequence.snapshot, kNoUnit));
}

}  // namespace qmill::engine
