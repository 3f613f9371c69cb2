// How a GPU keeps a row of 8-bit activations: a record for each 64 columns, which is one step of a
// tiled weight. A run is 32 values that share a step size, and each is close to size * code.
#pragma once

#include <cstdint>

#include "base/integer.h"
#include "formats/tiled/shape.h"

namespace qmill::tiled {

struct alignas(16) Int8Record {
  static constexpr int kRunCols = 32;

  /// Each 16 are in the order in which a weight's lanes hold their columns: 0, 1, 8, 9, 2, 3, 10...
  int8_t codes[kStepCols];
  struct alignas(8) Run {
    float size;
    float sum;  ///< Of its values as they are rounded, for weights with offsets.
  } runs[kStepCols / kRunCols];
};
/// At this size, records of neighbouring rows lie in different banks for an `ldmatrix`.
static_assert(sizeof(Int8Record) == 80);

/// A row that ends inside a record has a few bytes more, so that its size tells its length.
constexpr int64_t int8_row_bytes(int64_t cols) {
  return ceil_div(cols, kStepCols) * int64_t{sizeof(Int8Record)} + (cols % kStepCols == 0 ? 0 : 16);
}

}  // namespace qmill::tiled
