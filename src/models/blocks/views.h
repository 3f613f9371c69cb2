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

/// [tokens, cols] as the recurrent ops take it. Without `ends`, all sequences are equally long.
inline TensorView batched(const RecurrentBatch& batch, const TensorView& rows) {
  if (batch.ends.present()) return rows;
  const int64_t sequences = batch.resumed.shape[0], length = rows.shape[0] / sequences;
  TensorView padded = rows;
  padded.rank = 3;
  padded.shape = {sequences, length, rows.shape[1]};
  padded.strides = {length * rows.strides[0], rows.strides[0], 1};
  return padded;
}

}  // namespace qmill::models
