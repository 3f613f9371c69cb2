#include "plan/matmul_dots.h"

#include <algorithm>
#include <ostream>

#include "formats/list.h"

namespace qmill {
namespace {

/// An item is one pair of rows times one group of tokens. It costs a round trip to L2 for every few
/// thousand columns, so a block may have only a few.
constexpr int kMaxBlockItems = 2;
constexpr int kMaxCols = 8192;

}  // namespace

std::optional<DotsPlan> plan_dots(const MatmulShape& shape, MatmulPath path,
                                  const DeviceInfo& device) {
  const Format format = shape.weights[0].format;
  if (path != MatmulPath::kAuto || !is_dense(format) || shape.cols > kMaxCols ||
      std::ranges::any_of(shape.weights, [&](const Weight& w) { return w.format != format; })) {
    return {};
  }
  const int64_t pairs = shape.row_groups(2);
  const int group_tokens = pairs * shape.tokens <= device.multiprocessors || shape.tokens == 1
                               ? 1
                               : DotsPlan::kMaxGroupTokens;
  const int64_t groups = ceil_div(shape.tokens, group_tokens);
  if (pairs * groups > int64_t{kMaxBlockItems} * device.multiprocessors) return {};
  return DotsPlan{static_cast<int>(pairs), static_cast<int>(groups), group_tokens};
}

std::ostream& operator<<(std::ostream& out, const DotsPlan& plan) {
  return out << "dot products: " << plan.row_pairs << " pairs of rows x " << plan.token_groups
             << " groups of " << plan.group_tokens << " tokens";
}

}  // namespace qmill
