#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "engine/cache/pool.h"
#include "engine/cache/sequence.h"
#include "engine/limits.h"

namespace qmill::engine {

/// The host's books of slots, pages and recurrent states. It never touches the device.
///
/// Only whole pages are shared, and a sequence writes only after its last whole page. So no shared
/// page is ever written, and none has to be copied.
///
/// All steps go to one stream. A page can therefore be published as soon as the step that fills it
/// is enqueued, and be reused as soon as the last step that reads it is.
class CacheManager {
 public:
  explicit CacheManager(const Limits& limits);
  CacheManager(const CacheManager&) = delete;
  CacheManager& operator=(const CacheManager&) = delete;

  bool has_free_slot() const { return !free_slots_.empty(); }
  /// One for each group of layers, and then that of the snapshots.
  std::span<const Pool> pools() const { return pools_; }
  size_t known_prefixes() const { return tree_.size(); }

  /// Enters a sequence into the prefix cache with its prompt, of which it may take at most
  /// `usable_pages` from others. Without this it shares nothing.
  void enter(Sequence& sequence, std::span<const int32_t> prompt, int usable_pages);
  /// Tells of all of an entered sequence's tokens, when more have become known.
  void extend(Sequence& sequence, std::span<const int32_t> tokens);
  /// Removes all that the cache has of a released sequence's text.
  void withdraw(const Sequence& sequence);
  /// Undoes `enter`, after `release`.
  void leave(Sequence& sequence);

  /// The most pages, up to `usable_pages`, after which the cache has every kind of state.
  int cached_pages(const Sequence& sequence, int usable_pages) const;
  /// Gives a sequence a slot, and the state after some `cached_pages`. Returns the copy that must
  /// precede its first step, if there is one.
  std::optional<StateCopy> attach(Sequence& sequence, int pages = 0);
  /// Gives back its slot and all its pages.
  void release(Sequence& sequence);

  /// Whether the available pages would take a sequence to `length` tokens, a chunk at a time.
  bool has_room(const Sequence& sequence, int length) const;
  /// Gives it the pages for a step that ends at `length`, or none if they are not available.
  bool reserve(Sequence& sequence, int length);
  /// Where a step that would end at `length` should end, so that a wanted snapshot can be taken.
  int next_stop(const Sequence& sequence, int length) const;
  /// The copy that must follow a step that ends at `length`, if a snapshot is taken there.
  std::optional<StateCopy> plan_snapshot(Sequence& sequence, int length);
  /// Follows the step: publishes whole pages, and frees those that have left a window.
  void advance(Sequence& sequence, int length);
  /// Keeps the first `length` tokens of a sequence that shares nothing, and holds their pages.
  void truncate(Sequence& sequence, int length);

 private:
  Pool& snapshots() { return pools_.back(); }
  const Pool& snapshots() const { return pools_.back(); }
  bool lacks_wanted_snapshot(const Prefix& prefix) const;
  /// Whether a request that starts at a likely place would attend to a page of a group.
  bool serves_likely_start(const Sequence& sequence, const PageGroup& group, int page) const;
  void publish_pages(Sequence& sequence);
  void publish_snapshot(Sequence& sequence);

  Limits limits_;
  PrefixTree tree_;
  std::vector<Pool> pools_;
  std::vector<int> free_slots_;
};

}  // namespace qmill::engine
