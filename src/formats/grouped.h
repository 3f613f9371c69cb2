// Converts between a layer of qmill/grouped.h and rows of zero_point.h's blocks, on the host.
//
// A block's columns share a group. Where a layer's own order does not give that, as with act-order
// or a group that is no multiple of a block, its columns are sorted by group, and each group is
// filled up to whole blocks with columns that only ever meet activations of zero.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "qmill/grouped.h"

namespace qmill::grouped {

struct Extents {
  /// `tensors.qweight` has two axes, and `bits` and `group_size` are valid.
  explicit Extents(const GroupedTensors& tensors);

  int per_word;
  int64_t rows;
  int64_t cols;
  int64_t group_size;  ///< At most `cols`.
  int64_t groups;
};

/// The largest magnitude among scales in bf16 or f32.
float largest_wide_scale(const TensorView& scales);

struct ColumnOrder {
  static constexpr int32_t kFiller = -1;

  int block_cols = 0;
  std::vector<int32_t> columns;  ///< For each column of the blocks, the layer's, or `kFiller`.
  std::vector<int32_t> groups;   ///< For each block.

  bool operator==(const ColumnOrder&) const = default;
};

/// The order with the fewest columns, and of those the longest blocks. `g_idx` is in range.
ColumnOrder order_of(const GroupedTensors& tensors);

/// The order in which column k stays where it is, in group k / `group_size`. Only if blocks divide
/// the groups is it one that `order_of` gives.
ColumnOrder plain_order(int64_t cols, int64_t group_size, int block_cols);

/// Rows are converted this many at a time, so that tasks share no word of the tensors.
inline constexpr int64_t kTaskRows = 64;

/// These convert the rows of one task. `blocks` is the start of the layer's first row.
void to_blocks(const GroupedTensors& tensors, const ColumnOrder& order, int64_t task,
               std::byte* blocks);
void from_blocks(const std::byte* blocks, const ColumnOrder& order, int64_t task,
                 const GroupedTensors& tensors);

}  // namespace qmill::grouped
