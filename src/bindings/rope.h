#pragma once

#include "bindings/records.h"
#include "qmill/rope.h"

namespace qmill::bindings {

template <>
void list_fields(Fields& field, Rope& rope);

/// Gives one number for each token, such as its position, the shape [tokens, 1].
TensorView column_of(const ArgumentName& name, const ffi::Tensor& tensor);

}  // namespace qmill::bindings
