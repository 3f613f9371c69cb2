// Mirrored, the bytes of `b` lie at its last byte minus multiples of its strides. So `a` meets `b`
// if the distance from a's first byte to b's last is a sum of multiples of both tensors' strides.
#include "ops/overlap.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <span>

namespace qmill {
namespace {

constexpr int kMaxTries = 1 << 20;

/// The distances in bytes 0, `step`, 2 `step`, ..., `reach`.
struct Axis {
  int64_t step;
  int64_t reach;
};

struct Footprint {
  explicit Footprint(const TensorView& view) : first(reinterpret_cast<intptr_t>(view.data)) {
    const auto element = static_cast<int64_t>(size_of(view.dtype));
    axes.back() = {1, element - 1};
    last = first + element - 1;
    for (int axis = 0; axis < view.rank; ++axis) {
      const int64_t step = view.strides[axis] * element;
      const int64_t reach = (view.shape[axis] - 1) * step;
      (reach < 0 ? first : last) += reach;
      axes[axis] = {std::abs(step), std::abs(reach)};
    }
  }

  int64_t first;
  int64_t last;
  std::array<Axis, TensorView::kMaxRank + 1> axes{};
};

/// The same sums from fewer axes, sorted by step: an axis absorbs one whose gaps it fills.
std::span<Axis> merged(std::span<Axis> axes) {
  std::ranges::sort(axes, {}, &Axis::step);
  size_t count = 0;
  for (const Axis axis : axes) {
    if (axis.reach == 0) continue;
    Axis* inner = count > 0 ? &axes[count - 1] : nullptr;
    if (inner && axis.step % inner->step == 0 && axis.step <= inner->reach + inner->step) {
      inner->reach += axis.reach;
    } else {
      axes[count++] = axis;
    }
  }
  return axes.first(count);
}

/// Whether one distance from each of `axes`, whose reaches add up to `reach`, can sum to `total`.
bool has_sum(std::span<const Axis> axes, int64_t reach, int64_t total, int& tries) {
  if (axes.empty()) return total == 0;
  const Axis outer = axes.back();
  const int64_t inner_reach = reach - outer.reach;
  for (int64_t rest = std::max(total - outer.reach, total % outer.step);
       rest <= std::min(total, inner_reach); rest += outer.step) {
    if (++tries > kMaxTries) return true;
    if (has_sum(axes.first(axes.size() - 1), inner_reach, rest, tries)) return true;
  }
  return false;
}

}  // namespace

bool overlap(const TensorView& a, const TensorView& b) {
  const Footprint one(a), other(b);
  if (one.last < other.first || other.last < one.first) return false;
  std::array<Axis, 2 * (TensorView::kMaxRank + 1)> axes{};
  std::ranges::copy(other.axes, std::ranges::copy(one.axes, axes.begin()).out);
  const int64_t reach = (one.last - one.first) + (other.last - other.first);
  int tries = 0;
  return has_sum(merged(axes), reach, other.last - one.first, tries);
}

}  // namespace qmill
