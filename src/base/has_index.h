#pragma once

#include <cstdint>

#include "qmill/tensor.h"

namespace qmill {

/// Whether `view` has an entry `index` along `axis`.
constexpr bool has_index(const TensorView& view, int axis, int64_t index) {
  return index >= 0 && index < view.shape[axis];
}

}  // namespace qmill
