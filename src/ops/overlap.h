#pragma once

#include "qmill/tensor.h"

namespace qmill {

/// Whether two tensors that are not empty share a byte. Tensors that interleave with unrelated
/// strides, for which a search would take over a few milliseconds, count as sharing one.
bool overlap(const TensorView& a, const TensorView& b);

}  // namespace qmill
