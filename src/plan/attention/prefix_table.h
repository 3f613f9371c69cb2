// Which sequences of a batch start with the same pages: the contents of `shared_prefixes`.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/integer.h"

namespace qmill::attn {

/// Sequences whose page tables start alike are grouped into packs. A pack's queries attend to its
/// shared prefix together, as if they were the queries of one sequence (see prefix_pass.h).
///
/// The table lies on the device, where nothing has checked it, so the indices in it are clamped.
struct PrefixTable {
  /// A pack has from two members up to this many.
  static constexpr int kMaxMembers = 16;

  /// Each row has an entry for each sequence.
  enum Row : uint8_t {
    kPackStarts,  ///< Pack i has the members from entry i up to entry i + 1.
    kPackKeys,    ///< The tokens of each pack's prefix, which fill whole pages.
    kMembers,     ///< The sequences of one pack after another.
    kSharedKeys,  ///< By sequence: the length of its pack's prefix, or 0 if it is in no pack.
    kRows,
  };

  const int* data;
  int64_t stride;
  const int* lengths;  ///< The length of each sequence.
  int sequences;       ///< 0 without a table.

  /// The number of packs for which the grid has blocks. Reserving blocks for empty packs makes the
  /// other packs' units larger and slower. So there is room for only twice the packs that a batch
  /// with a single shared prefix needs.
  static constexpr int most_packs(int sequences) {
    return std::min(sequences / 2, std::max(4, 2 * ceil_div(sequences, int{kMaxMembers})));
  }

  constexpr bool present() const { return sequences > 0; }
  constexpr int packs() const { return most_packs(sequences); }
  constexpr const int* row(Row which) const { return data + which * stride; }

  /// The sequence at `place` in `kMembers`.
  constexpr int member(unsigned place) const {
    const unsigned last = sequences - 1;
    return static_cast<int>(std::min<unsigned>(row(kMembers)[std::min(place, last)], last));
  }

  /// How many of the first keys of a sequence of `length` keys its pack attends to.
  constexpr int shared_keys(int sequence, int length) const {
    const int keys = present() ? row(kSharedKeys)[sequence] : 0;
    return keys > 0 && keys < length ? keys : 0;
  }
};

}  // namespace qmill::attn
