#include "ops/stored_product.h"

#include <cmath>

#include "base/integer.h"
#include "ops/stored_weight.h"

namespace qmill {

bool StoredProducts::next() {
  const int64_t first_row = next_row_;
  size_t count = 0;
  args_ = whole_;
  reorder_bytes_ = 0;
  for (; next_weight_ < whole_.weights.size() && reorder_bytes_ == 0; ++next_weight_) {
    const Weight& weight = whole_.weights[next_weight_];
    if (weight.rows == 0) continue;
    const StoredWeight stored(weight);
    if (stored.reordered && count > 0) break;
    if (stored.reordered) read_reordered_inputs(weight);
    weights_[count++] = stored.blocks;
    next_row_ += weight.rows;
  }
  args_.weights = {weights_.data(), count};
  if (count > 0 && whole_.weights.size() > 1) {  // So there is no gate.
    args_.y = whole_.y.slice(1, first_row, next_row_ - first_row);
    if (whole_.bias.present())
      args_.bias = whole_.bias.slice(whole_.bias.rank - 1, first_row, next_row_ - first_row);
  }
  if (whole_.prefetch != nullptr) {
    prefetch_ = StoredWeight(*whole_.prefetch).blocks;
    args_.prefetch = next_weight_ == whole_.weights.size() ? &prefetch_ : nullptr;
  }
  return count > 0;
}

void StoredProducts::read_reordered_inputs(const Weight& weight) {
  const StoredWeight stored(weight);
  const TensorView& x = whole_.x;
  const int64_t cols = stored.blocks.cols;
  const size_t norm_bytes = round_up(cols * sizeof(float), 256);
  reorder_bytes_ = norm_bytes + round_up(x.shape[0] * cols * size_of(x.dtype), 256);

  args_.x = TensorView::contiguous(workspace_ != nullptr ? workspace_ + norm_bytes : nullptr,
                                   x.dtype, x.device, {x.shape[0], cols});
  reorder_ = {
      .x = x, .columns = workspace_ != nullptr ? stored.columns() : nullptr, .out = args_.x};
  if (!whole_.norm_weight.present()) return;
  // The norm's mean will count the zeros that fill the blocks. Its weights and eps make up for
  // that.
  const double share = static_cast<double>(weight.cols) / static_cast<double>(cols);
  args_.norm_weight = TensorView::contiguous(workspace_, DType::kF32, x.device, {cols});
  args_.norm_eps = static_cast<float>(whole_.norm_eps * share);
  reorder_.norm_weight = static_cast<const float*>(whole_.norm_weight.data);
  reorder_.norm_factor = static_cast<float>(std::sqrt(share));
  reorder_.norm_out = static_cast<float*>(args_.norm_weight.data);
}

}  // namespace qmill
