#pragma once

#include <cstdint>
#include <span>

#include "base/integer.h"
#include "qmill/weight.h"

namespace qmill {

/// What the plan of a product depends on. None of it is empty.
struct MatmulShape {
  int64_t tokens;  ///< With experts, the slots: each use of an expert by a token.
  int64_t cols;
  std::span<const Weight> weights;  ///< Only their formats and rows count.
  int experts = 0;
  bool prefetches = false;  ///< Whether the product fetches the start of the next one's weight.

  /// The weights' rows, each weight's rounded up, in groups of `rows`.
  int64_t row_groups(int rows) const {
    int64_t groups = 0;
    for (const Weight& weight : weights) groups += ceil_div(weight.rows, rows);
    return groups;
  }
};

}  // namespace qmill
