#pragma once

#include <tvm/ffi/container/tensor.h>

#include <cstdint>

#include "bindings/records.h"
#include "qmill/weight.h"

namespace qmill::bindings {

/// A GGUF format's id. For GPTQ and AWQ, the `Grouping` is packed above the format's.
using FormatKey = int64_t;

FormatKey key_of(const Weight& weight);

void check_buffer(const TensorView& bytes, size_t needed);

/// Python holds a weight as a tensor of bytes, its `FormatKey` and its shape.
template <>
void list_fields(Fields& field, Weight& weight);

}  // namespace qmill::bindings
