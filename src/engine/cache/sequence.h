#pragma once

#include <cstdint>
#include <vector>

#include "engine/cache/prefix_tree.h"

namespace qmill::engine {

/// Where a sequence's tokens lie in one group of layers.
struct PageTable {
  std::vector<int32_t> pages;
  int first_held = 0;  ///< The entries before it lie behind the window, and are stale.
};

/// What one text holds of the cache. Only a `CacheManager` changes it.
struct Sequence {
  static constexpr int kNoSlot = -1;

  /// Finds its recurrent state and its latest sample on the device.
  int slot = kNoSlot;
  int length = 0;                 ///< The tokens whose steps have been enqueued.
  std::vector<PageTable> tables;  ///< For each group.
  /// Its length after its last round in this slot, or 0. The drafter has been told of so much, and
  /// of the next token. The scheduler sets it.
  int drafted_length = 0;

  uint32_t partition = 0;         ///< As `Request::cache_partition`. Its owner sets it.
  std::vector<Prefix*> prefixes;  ///< For each whole page of its tokens, computed or not.
  int published_pages = 0;
  int32_t snapshot =
      kNoUnit;  ///< Holds its state after `snapshot_pages`, and is not yet published.
  int snapshot_pages = 0;
};

/// A copy between rows of the recurrent states. Those of the slots precede the snapshots.
struct StateCopy {
  int from = 0;
  int to = 0;
};

}  // namespace qmill::engine
