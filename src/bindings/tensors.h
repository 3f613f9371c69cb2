// Between DLPack's tensors and qmill's.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/optional.h>

#include <cstddef>
#include <span>
#include <string_view>

#include "bindings/export.h"
#include "qmill/tensor.h"
#include "qmill/unfused.h"

namespace qmill::bindings {

using OptionalTensor = ffi::Optional<ffi::Tensor>;

Device device_of(DLDevice device);

/// `name` is the argument, for errors.
TensorView view_of(std::string_view name, const ffi::Tensor& tensor);
/// Takes its elements for those of `type`, which has their size.
TensorView view_of(std::string_view name, const ffi::Tensor& tensor, DType type);
inline TensorView view_of(std::string_view name, const OptionalTensor& tensor) {
  return tensor.has_value() ? view_of(name, *tensor) : TensorView{};
}

/// INT8 and FP8 are seen as u8, and `bytes` tells which they are.
TensorView convertible_view(std::string_view name, const ffi::Tensor& tensor, ByteType& bytes);

/// [..., width] as [tokens, width].
TensorView matrix_of(std::string_view name, const ffi::Tensor& tensor);

/// The memory of a contiguous tensor on the host.
std::span<std::byte> host_bytes(std::string_view name, const ffi::Tensor& tensor);

/// An uninitialized tensor in qmill's own memory.
ffi::Tensor allocate(const ffi::Shape& shape, DLDataType dtype, DLDevice device);

inline constexpr DLDataType kByte{kDLUInt, 8, 1};

}  // namespace qmill::bindings
