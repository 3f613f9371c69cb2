// A batch of sequences for the recurrent ops, in either layout.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <optional>
#include <ostream>
#include <vector>

#include "qmill/recurrence.h"
#include "support/device_tensor.h"
#include "support/random.h"

namespace qmill::test {

inline constexpr double kUnwritten = std::numeric_limits<double>::quiet_NaN();

struct BatchShape {
  std::vector<int> lengths;
  int channels = 72;
  bool packed = false;
  std::vector<int> slots{};    ///< Empty for the default.
  std::vector<int> resumed{};  ///< Empty for none.
  DType dtype = DType::kF32;
  Placement placement{};
  std::vector<int> drafts{};  ///< Empty for none.

  int size() const { return static_cast<int>(lengths.size()); }
  int slot_count() const { return size() + 2; }
  int slot(int b) const { return slots.empty() ? b : slots[b]; }
  bool skipped(int b) const { return slot(b) < 0 || slot(b) >= slot_count(); }
  bool resumes(int b) const { return !resumed.empty() && resumed[b] != 0; }
  int kept(int b) const { return lengths[b] - (drafts.empty() ? 0 : drafts[b]); }
  int64_t longest() const { return std::ranges::max(lengths); }

  /// Of each sequence, and then the number of rows.
  std::vector<int64_t> first_rows() const {
    const int64_t padded = longest();
    std::vector<int64_t> firsts = {0};
    for (const int length : lengths) firsts.push_back(firsts.back() + (packed ? length : padded));
    return firsts;
  }
  int64_t rows() const { return first_rows().back(); }

  std::vector<int64_t> shape(int64_t width) const {
    if (packed) return {rows(), width};
    return {size(), longest(), width};
  }

  /// Rounded normal values for each token, and NaN for padding.
  std::vector<double> random_tokens(Random& random, int64_t width, double deviation = 1) const {
    std::vector<double> values(rows() * width, kUnwritten);
    const std::vector<int64_t> firsts = first_rows();
    for (int b = 0; b < size(); ++b) {
      std::ranges::copy(rounded(dtype, random.normals(lengths[b] * width, deviation)),
                        values.begin() + firsts[b] * width);
    }
    return values;
  }

  /// Random states of `width` values, and NaN for those that must not be read.
  std::vector<double> random_states(Random& random, int64_t width) const {
    std::vector<double> values = rounded(DType::kF32, random.normals(slot_count() * width));
    for (int b = 0; b < size(); ++b) {
      if (!skipped(b) && !resumes(b))
        std::fill_n(values.begin() + slot(b) * width, width, kUnwritten);
    }
    return values;
  }

  void draw_drafts(Random& random) {
    for (const int length : lengths) {
      const auto some = static_cast<int>(random.integer(0, length));
      drafts.push_back(random.pick({0, std::min(length, 3), some, length}));
    }
  }

  /// No tokens, and more tokens and more sequences than one axis of a GPU's grid holds.
  static std::vector<BatchShape> extremes() {
    return {{.lengths = {0, 0}},
            {.lengths = {0}, .packed = true},
            {.lengths = {70000}, .channels = 2},
            {.lengths = std::vector(70000, 1), .channels = 2},
            {.lengths = std::vector(70000, 2), .channels = 2, .packed = true}};
  }

  static BatchShape random(Random& random) {
    BatchShape batch{.lengths = std::vector<int>(random.integer(1, 5)),
                     .channels = random.pick({1, 7, 24, 64, 130, 132, 520}),
                     .packed = random.coin(),
                     .dtype = random.pick({DType::kF32, DType::kF16, DType::kBF16}),
                     .placement = random.pick<Placement>({{}, {}, {4, 8}, {1, 0}, {0, 1}})};
    const int longest = random.pick({1, 4, 20, batch.channels > 100 ? 70 : 700});
    for (int& length : batch.lengths) length = static_cast<int>(random.integer(0, longest));
    const bool slots = random.coin(), resumed = random.coin();
    for (int b = 0; b < batch.size(); ++b) {
      const int own = batch.size() - b;
      if (slots) batch.slots.push_back(random.pick({own, own, own, -1, batch.slot_count()}));
      if (resumed) batch.resumed.push_back(random.pick({0, 1, 300}));
    }
    return batch;
  }
};

inline std::ostream& operator<<(std::ostream& out, const BatchShape& batch) {
  out << batch.dtype << (batch.packed ? " packed, " : " padded, ") << batch.channels
      << " channels, offset " << batch.placement.offset << ", gap " << batch.placement.row_gap;
  constexpr int kMostShown = 20;
  for (int b = 0; b < std::min(batch.size(), kMostShown); ++b) {
    out << "; " << batch.lengths[b] << " tokens in slot " << batch.slot(b)
        << (batch.resumes(b) ? ", resumed" : "") << ", " << batch.kept(b) << " kept";
  }
  return out;
}

/// Owns the tensors of a call.
class BatchTensors {
 public:
  BatchTensors(Context& ctx, const BatchShape& batch) : ctx_(ctx), batch_(batch) {}

  /// Absent if there are no `values`, unless the shape holds none.
  TensorView add(const std::vector<int64_t>& shape, const std::vector<double>& values,
                 std::optional<DType> dtype = {}) {
    if (values.empty() && std::ranges::min(shape) > 0) return {};
    return tensors_
        .emplace_back(
            DeviceTensor::of(ctx_, dtype.value_or(batch_.dtype), shape, values, batch_.placement))
        .view();
  }

  RecurrentBatch sequences() {
    std::vector<int> ends(batch_.size());
    std::partial_sum(batch_.lengths.begin(), batch_.lengths.end(), ends.begin());
    return {.ends = batch_.packed ? integers(ends) : TensorView{},
            .lengths = batch_.packed ? TensorView{} : integers(batch_.lengths),
            .slots = integers(batch_.slots),
            .resumed = integers(batch_.resumed)};
  }

  TensorView integers(const std::vector<int>& values) {
    return add({batch_.size()}, {values.begin(), values.end()}, DType::kI32);
  }

 private:
  Context& ctx_;
  BatchShape batch_;
  std::vector<DeviceTensor> tensors_;
};

/// Values with a bound on each one's error. NaN is expected where nothing is written.
struct Expected {
  std::vector<double> values;
  std::vector<double> bounds = std::vector<double>(values.size());

  /// The index of the first entry of `actual` that is wrong, or -1.
  int64_t first_miss(const std::vector<double>& actual) const {
    for (size_t i = 0; i < values.size(); ++i) {
      const bool right = std::isnan(values[i]) ? std::isnan(actual[i])
                                               : std::abs(actual[i] - values[i]) <= bounds[i];
      if (!right) return static_cast<int64_t>(i);
    }
    return -1;
  }

  /// With `error` before it is rounded to `dtype`, whose subnormals are at most 2^-24 apart.
  void set(int64_t i, double value, double error, DType dtype) {
    values[i] = value;
    bounds[i] = error + (std::abs(value) + error) * unit_roundoff(dtype) +
                (dtype == DType::kF16 ? 0x1p-25 : 1e-30);
  }
};

}  // namespace qmill::test
