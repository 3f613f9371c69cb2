#pragma once

#include <tvm/ffi/container/tensor.h>

#include <cstdint>

#include "bindings/export.h"
#include "qmill/weight.h"

namespace qmill::bindings {

/// A GGUF format's id. For GPTQ and AWQ, the `Grouping` is packed above the format's.
using FormatKey = int64_t;

FormatKey key_of(const Weight& weight);

/// Python holds a weight as a tensor of bytes, its `FormatKey` and its shape.
Weight weight_of(const ffi::Tensor& packed, FormatKey format, int64_t rows, int64_t cols);

}  // namespace qmill::bindings
