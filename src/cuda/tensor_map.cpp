#include "cuda/tensor_map.h"

#include <array>

#include "cuda/check.h"

namespace qmill::cuda {
namespace {

/// Looked up at run time, so that the library loads where there is no driver.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault),
        "find the driver's tensor map encoder");
  require<DeviceError>(function != nullptr, "the GPU driver is too old for tensor maps");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

CUtensorMap swizzled_tensor_map(const void* data, int64_t rows, int64_t cols,
                                int64_t row_stride_bytes, int box_rows) {
  static const auto encode = find_encoder();
  const std::array extents = {static_cast<cuuint64_t>(cols), static_cast<cuuint64_t>(rows)};
  const auto stride = static_cast<cuuint64_t>(row_stride_bytes);
  const std::array<cuuint32_t, 2> box = {64, static_cast<cuuint32_t>(box_rows)};
  const std::array<cuuint32_t, 2> steps = {1, 1};
  CUtensorMap map;
  const CUresult status = encode(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(data), extents.data(), &stride,
      box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require<DeviceError>(status == CUDA_SUCCESS, "could not describe a [", rows, ", ", cols,
                       "] matrix to the copy engine: driver error ", status);
  return map;
}

}  // namespace qmill::cuda
