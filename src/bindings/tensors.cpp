#include "bindings/tensors.h"

#include <tvm/ffi/dtype.h>

#include <memory>

#include "base/require.h"
#include "qmill/context.h"
#include "runtime/runtime.h"

namespace qmill::bindings {
namespace {

DType dtype_of(const ArgumentName& name, DLDataType type) {
  if (type == DLDataType{kDLFloat, 32, 1}) return DType::kF32;
  if (type == DLDataType{kDLFloat, 16, 1}) return DType::kF16;
  if (type == DLDataType{kDLBfloat, 16, 1}) return DType::kBF16;
  if (type == DLDataType{kDLInt, 32, 1}) return DType::kI32;
  if (type == kByte || type == DLDataType{kDLBool, 8, 1}) return DType::kU8;
  fail(name, " is ", ffi::DLDataTypeToString(type),
       ", and qmill takes float32, float16 or bfloat16 values and int32 indices");
}

/// Lets an `ffi::Tensor` own a `Buffer`. The tensor copies its allocator.
struct BufferAllocator {
  std::shared_ptr<Buffer> buffer;

  void AllocData(DLTensor* tensor) {
    buffer = std::make_shared<Buffer>(device_of(tensor->device), ffi::GetDataSize(*tensor));
    tensor->data = buffer->data();
  }
  void FreeData(DLTensor* /*tensor*/) { buffer.reset(); }
};

}  // namespace

Device device_of(DLDevice device) {
  if (device.device_type == kDLCUDA) return Device::cuda(device.device_id);
  require(device.device_type == kDLCPU || device.device_type == kDLCUDAHost,
          "qmill runs on the CPU and on CUDA, not on DLPack device type ", device.device_type);
  return Device::cpu();
}

TensorView view_of(const ArgumentName& name, const ffi::Tensor& tensor) {
  require(tensor.defined(), name, " is None, and must be a tensor");
  return view_of(name, tensor, dtype_of(name, tensor.dtype()));
}

TensorView view_of(const ArgumentName& name, const ffi::Tensor& tensor, DType type) {
  require(tensor.ndim() >= 1 && tensor.ndim() <= TensorView::kMaxRank, name, " has ", tensor.ndim(),
          " axes, and must have 1 to ", TensorView::kMaxRank);
  TensorView view{.data = static_cast<std::byte*>(tensor.data_ptr()) + tensor.byte_offset(),
                  .dtype = type,
                  .device = device_of(tensor.device()),
                  .rank = tensor.ndim()};
  // Frameworks give any stride to an axis of one entry, and to every axis of an empty tensor.
  int64_t dense_stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = tensor.size(axis);
    const bool arbitrary = view.shape[axis] == 1 || tensor.numel() == 0;
    view.strides[axis] = arbitrary ? dense_stride : tensor.stride(axis);
    dense_stride = view.strides[axis] * view.shape[axis];
  }
  return view;
}

TensorView convertible_view(const ArgumentName& name, const ffi::Tensor& tensor, ByteType& bytes) {
  const DLDataType type = tensor.dtype();
  if (type.bits != 8) return view_of(name, tensor);
  require(type.code == kDLInt || type.code == kDLFloat8_e4m3fn, name,
          " has bytes that are neither int8 nor float8_e4m3fn");
  bytes = type.code == kDLInt ? ByteType::kInt8 : ByteType::kFp8;
  return view_of(name, tensor, DType::kU8);
}

TensorView matrix_of(const ArgumentName& name, const ffi::Tensor& tensor) {
  const TensorView view = view_of(name, tensor);
  const int last = view.rank - 1;
  TensorView matrix = TensorView::contiguous(view.data, view.dtype, view.device, {1, 1});
  matrix.shape[1] = view.shape[last];
  matrix.strides = {view.shape[last], view.strides[last]};
  for (int axis = last - 1; axis >= 0; --axis) {
    if (matrix.shape[0] == 1) matrix.strides[0] = view.strides[axis];
    require(view.strides[axis] == matrix.shape[0] * matrix.strides[0], name,
            "'s rows are unevenly spaced: pass a contiguous copy");
    matrix.shape[0] *= view.shape[axis];
  }
  return matrix;
}

std::span<std::byte> host_bytes(const ArgumentName& name, const ffi::Tensor& tensor) {
  require(!device_of(tensor.device()).is_cuda() && (tensor.numel() == 0 || tensor.IsContiguous()),
          name, " must be contiguous and in host memory");
  return {static_cast<std::byte*>(tensor.data_ptr()) + tensor.byte_offset(),
          ffi::GetDataSize(static_cast<size_t>(tensor.numel()), tensor.dtype())};
}

ffi::Tensor allocate(const ffi::Shape& shape, DLDataType dtype, DLDevice device) {
  return ffi::Tensor::FromNDAlloc(BufferAllocator{}, shape, dtype, device);
}

QMILL_EXPORT(allocate, allocate);
QMILL_EXPORT(cuda_device_count, cuda_device_count);
QMILL_EXPORT(cuda_driver_problem, cuda_driver_problem);

}  // namespace qmill::bindings
