#pragma once

#include <tvm/ffi/container/array.h>

#include <memory>
#include <string>

#include "bindings/tensors.h"
#include "io/checkpoint.h"

namespace qmill::bindings {

/// The name, type, shape and read-only bytes of a tensor. The bytes keep `checkpoint` mapped.
ffi::Array<ffi::Any> export_tensor(std::shared_ptr<const io::Checkpoint> checkpoint,
                                   const std::string& name, const io::StoredTensor& tensor);

}  // namespace qmill::bindings
