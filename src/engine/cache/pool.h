#pragma once

#include <cstdint>
#include <vector>

#include "engine/cache/prefix_tree.h"

namespace qmill::engine {

/// Numbered units of memory: the pages of a group of layers, or the snapshots of recurrent state.
///
/// A unit is free, or held by sequences, or idle: published under a prefix and held by nobody. Idle
/// units are evicted only when none is free: first the expendable ones, and then the others, each
/// in the order in which they became idle. No member allocates.
class Pool {
 public:
  /// `index` is this pool's place in `Prefix::units`.
  Pool(PrefixTree& tree, size_t index, int size);

  int size() const { return static_cast<int>(units_.size()) - 2; }
  /// The units that are free or idle.
  int available() const { return available_; }
  int holders(int32_t unit) const { return units_[unit].holders; }
  bool is_published(int32_t unit) const { return units_[unit].prefix != nullptr; }
  /// The unit that is published under `prefix`, or `kNoUnit`.
  int32_t find(const Prefix& prefix) const { return prefix.units[index_]; }

  /// A unit to write to, with one holder. One must be available.
  int32_t take();
  /// Adds a holder to a published unit.
  void share(int32_t unit);
  void release(int32_t unit, bool expendable = false);
  /// Offers a held unit, which is never written again, to all who reach `prefix`. It replaces
  /// an idle unit there, and stays private if that one is held.
  void publish(int32_t unit, Prefix& prefix);
  /// Takes back the unit that is published under `prefix`, if any. Its holders keep it.
  void withdraw(Prefix& prefix);

 private:
  struct Unit {
    int holders = 0;
    bool expendable = false;
    Prefix* prefix = nullptr;
    int32_t previous = 0;  ///< Neighbours in the ring of available units, in the order of taking.
    int32_t next = 0;
  };

  // The ring has two entries that are no units: its start, and the end of the expendable units.
  int32_t start() const { return size(); }
  int32_t divider() const { return size() + 1; }
  void link_before(int32_t next, int32_t unit);
  void unlink(int32_t unit);

  PrefixTree& tree_;
  size_t index_;
  std::vector<Unit> units_;
  int available_ = 0;
};

}  // namespace qmill::engine
