#include "bindings/checkpoint.h"

#include <tvm/ffi/container/shape.h>

#include <utility>

namespace qmill::bindings {
namespace {

/// Lets an `ffi::Tensor` point into a checkpoint's files, and keep them mapped.
struct MappedBytes {
  std::shared_ptr<const io::Checkpoint> checkpoint;
  const std::byte* data;

  void AllocData(DLTensor* tensor) { tensor->data = const_cast<std::byte*>(data); }
  void FreeData(DLTensor* /*tensor*/) { checkpoint.reset(); }
};

/// The metadata as JSON, and each tensor.
ffi::Array<ffi::Any> read_checkpoint(const ffi::Bytes& path) {
  const auto checkpoint = std::make_shared<io::Checkpoint>(io::open_checkpoint(std::string(path)));
  ffi::Array<ffi::Array<ffi::Any>> tensors;
  for (const io::StoredTensor& tensor : checkpoint->tensors) {
    tensors.push_back(export_tensor(checkpoint, tensor.name, tensor));
  }
  return {ffi::String(io::to_json(checkpoint->metadata)), tensors};
}

}  // namespace

ffi::Array<ffi::Any> export_tensor(std::shared_ptr<const io::Checkpoint> checkpoint,
                                   const std::string& name, const io::StoredTensor& tensor) {
  return {ffi::Bytes(name), ffi::String(tensor.type), ffi::Shape(tensor.shape),
          ffi::Tensor::FromNDAlloc(MappedBytes{std::move(checkpoint), tensor.data.data()},
                                   ffi::Shape{std::ssize(tensor.data)}, kByte, {kDLCPU, 0})};
}

QMILL_EXPORT(read_checkpoint, read_checkpoint);

}  // namespace qmill::bindings
