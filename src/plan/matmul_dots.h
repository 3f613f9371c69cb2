// When a product is so small that plain dot products beat the tensor cores.
#pragma once

#include <iosfwd>
#include <optional>

#include "plan/device_info.h"
#include "plan/matmul_shape.h"
#include "qmill/matmul.h"

namespace qmill {

/// A block takes one pair of rows and one group of tokens at a time.
struct DotsPlan {
  static constexpr int kMaxGroupTokens = 4;

  int row_pairs;
  int token_groups;
  int group_tokens;  ///< Either 1 or `kMaxGroupTokens`.

  constexpr int items() const { return row_pairs * token_groups; }
};

/// Returns a plan only if the weights have one float type and few rows, as a router's do.
std::optional<DotsPlan> plan_dots(const MatmulShape& shape, MatmulPath path,
                                  const DeviceInfo& device);

std::ostream& operator<<(std::ostream& out, const DotsPlan& plan);

}  // namespace qmill
