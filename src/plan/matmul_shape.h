#pragma once

#include <cstdint>
#include <span>

#include "base/integer.h"
#include "qmill/weight.h"

namespace qmill {

/// The sizes that a product's plan depends on. It has at least one token, row and column.
struct MatmulShape {
  int64_t tokens;  ///< With experts, the slots: each use of an expert by a token.
  int64_t cols;
  std::span<const Weight> weights;  ///< Only their formats and rows count.
  int experts = 0;
  bool prefetches = false;  ///< Whether the product fetches the start of the next one's weight.

  /// The number of groups of `rows` rows in the weights. Each weight is rounded up separately.
  int64_t row_groups(int rows) const {
    int64_t groups = 0;
    for (const Weight& weight : weights) groups += ceil_div(weight.rows, rows);
    return groups;
  }
};

}  // namespace qmill
