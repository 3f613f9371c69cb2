#pragma once

#include <tvm/ffi/container/tensor.h>

#include <cstdint>

#include "bindings/export.h"
#include "qmill/weight.h"

namespace qmill::bindings {

/// Python holds a weight as a tensor of bytes, its format's GGUF id and its shape.
Weight weight_of(const ffi::Tensor& packed, int format, int64_t rows, int64_t cols);

}  // namespace qmill::bindings
