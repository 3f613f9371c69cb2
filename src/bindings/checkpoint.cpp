#include "io/checkpoint.h"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/shape.h>

#include <string>

#include "bindings/export.h"

namespace qmill::bindings {
namespace {

/// The metadata as JSON, and the name, type, shape and stored bytes of each tensor.
ffi::Array<ffi::Any> read_checkpoint(const ffi::Bytes& path) {
  const io::Checkpoint checkpoint = io::open_checkpoint(std::string(path));
  ffi::Array<ffi::Array<ffi::Any>> tensors;
  for (const io::StoredTensor& tensor : checkpoint.tensors) {
    tensors.push_back({ffi::Bytes(tensor.name), ffi::String(tensor.type), ffi::Shape(tensor.shape),
                       static_cast<int64_t>(tensor.data.size())});
  }
  return {ffi::String(io::to_json(checkpoint.metadata)), tensors};
}

}  // namespace

QMILL_EXPORT(read_checkpoint, read_checkpoint);

}  // namespace qmill::bindings
