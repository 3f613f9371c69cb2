// Back ends know only rows of blocks. This is how the front doors present any weight as those.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "qmill/weight.h"

namespace qmill {

/// The buffer of a weight with `Grouping::reordered_cols` ends with its `ColumnOrder`:
///
///     | blocks, in the back end's layout | i32 for each column | i32 for each block of a row |
struct StoredWeight {
  /// `weight` has passed `check_weight_shape`. Its `data` is not read.
  explicit StoredWeight(const Weight& weight);

  /// On the device: for each column of `blocks` the weight's own, or a negative number. Null if the
  /// columns are the weight's own.
  int32_t* columns() const;
  /// On the device, if there are `columns`: the group of each block of a row.
  int32_t* groups() const { return columns() + blocks.cols; }

  size_t bytes() const;

  /// These are the back end's functions. Row r is row r / n of the r % n-th of n `sources`.
  /// Any `outer_scales` are [rows, `count_outer_scales`]. Without them, packing takes ones.
  void pack(Context& ctx, std::span<const std::byte* const> sources,
            std::vector<float> outer_scales = {}) const;
  /// Returns the outer scales.
  std::vector<float> unpack(Context& ctx, std::byte* destination) const;

  Weight blocks;
  bool reordered = false;

 private:
  size_t blocks_bytes() const;

  int64_t row_blocks_ = 0;
};

}  // namespace qmill
