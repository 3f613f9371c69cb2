// Between DLPack's tensors and qmill's.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/optional.h>

#include <cstddef>
#include <ostream>
#include <span>
#include <string_view>

#include "bindings/export.h"
#include "qmill/tensor.h"
#include "qmill/unfused.h"

namespace qmill::bindings {

using OptionalTensor = ffi::Optional<ffi::Tensor>;

/// An argument as errors name it. The parts are only joined when there is an error.
struct ArgumentName {
  ArgumentName(const char* name) : argument(name) {}
  ArgumentName(std::string_view of_op, std::string_view name) : op(of_op), argument(name) {}

  friend std::ostream& operator<<(std::ostream& out, const ArgumentName& name) {
    return out << name.op << (name.op.empty() ? "" : ": ") << name.argument;
  }

  std::string_view op;
  std::string_view argument;
};

Device device_of(DLDevice device);

TensorView view_of(const ArgumentName& name, const ffi::Tensor& tensor);
/// Takes its elements for those of `type`, which has their size.
TensorView view_of(const ArgumentName& name, const ffi::Tensor& tensor, DType type);
inline TensorView view_of(const ArgumentName& name, const OptionalTensor& tensor) {
  return tensor.has_value() ? view_of(name, *tensor) : TensorView{};
}

/// INT8 and FP8 are seen as u8, and `bytes` tells which they are.
TensorView convertible_view(const ArgumentName& name, const ffi::Tensor& tensor, ByteType& bytes);

/// [..., width] as [tokens, width].
TensorView matrix_of(const ArgumentName& name, const ffi::Tensor& tensor);

/// The memory of a contiguous tensor on the host.
std::span<std::byte> host_bytes(const ArgumentName& name, const ffi::Tensor& tensor);

/// An uninitialized tensor in qmill's own memory.
ffi::Tensor allocate(const ffi::Shape& shape, DLDataType dtype, DLDevice device);

inline constexpr DLDataType kByte{kDLUInt, 8, 1};

}  // namespace qmill::bindings
