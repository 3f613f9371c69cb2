#pragma once

#include <cstdint>

#include "qmill/tensor.h"

namespace qmill {

/// The address of entry `row` along the first axis of `view`, whose elements are `T`s.
template <class T>
constexpr T* row_of(const TensorView& view, int64_t row = 0) {
  return static_cast<T*>(view.data) + row * view.strides[0];
}

}  // namespace qmill
