// Other shapes for the same elements.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "qmill/recurrence.h"
#include "qmill/tensor.h"

namespace qmill::models {

/// [rows, cols] as [rows, ...extents], whose product is `cols`.
inline TensorView unflatten(TensorView view, std::initializer_list<int64_t> extents) {
  int64_t stride = view.shape[1];
  view.rank = 1;
  for (const int64_t extent : extents) {
    view.shape[view.rank] = extent;
    view.strides[view.rank++] = extent == 0 ? 0 : stride /= extent;
  }
  return view;
}

/// [tokens, cols] as the recurrent ops take it. One token for each sequence is a padded batch.
inline TensorView batched(const RecurrentBatch& batch, const TensorView& rows) {
  return batch.ends.present() ? rows : unflatten(rows, {1, rows.shape[1]});
}

}  // namespace qmill::models
