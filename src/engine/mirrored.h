#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "base/rows.h"
#include "runtime/runtime.h"

namespace qmill::engine {

/// An i32 tensor on the device whose contents the host remembers, so that writing to it copies only
/// what has changed. In a run of decode steps that is usually nothing.
class Mirrored {
 public:
  /// `view` is contiguous and has one or two axes.
  explicit Mirrored(const TensorView& view) : view_(view) {}

  TensorView first(int64_t rows) const { return view_.slice(0, 0, rows); }

  /// Enqueues writing `values` from the start of `row`.
  void write(Context& ctx, std::span<const int32_t> values, int64_t row = 0) {
    const int64_t start = row * view_.strides[0];
    if (known_.empty()) known_.assign(view_.elements(), kUnknown);
    const auto [changed, stale] =
        std::mismatch(values.begin(), values.end(), known_.begin() + start);
    const std::span rest(changed, values.end());
    copy_bytes(ctx, row_of<int32_t>(view_) + (stale - known_.begin()), rest.data(),
               rest.size_bytes());
    std::ranges::copy(rest, stale);
  }

  /// Takes note that a kernel adds 1 to each of the first `count` values, which have been written.
  void note_increment(int64_t count) {
    for (int64_t& value : std::span(known_).first(count)) ++value;
  }

 private:
  static constexpr int64_t kUnknown = INT64_MIN;

  TensorView view_;
  std::vector<int64_t> known_;
};

}  // namespace qmill::engine
