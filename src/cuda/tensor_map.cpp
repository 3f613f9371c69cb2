#include "cuda/tensor_map.h"

#include <algorithm>

#include "base/require.h"
#include "cuda/driver.h"

namespace qmill::cuda {
namespace {

/// `extents` run from the contiguous axis outwards, and `stride_bytes` are those of the other axes.
template <size_t Rank>
CUtensorMap encode_map(const void* data, const std::array<int64_t, Rank>& extents,
                       const std::array<int64_t, Rank - 1>& stride_bytes,
                       const std::array<int, Rank - 1>& outer_box) {
  static const auto encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  std::array<cuuint32_t, Rank> box = {64};
  std::ranges::copy(outer_box, box.begin() + 1);
  std::array<cuuint32_t, Rank> steps;
  steps.fill(1);
  // Fetching 256 bytes for each shorter row costs up to 6% of attention on an H100.
  const auto promotion = extents[0] * sizeof(uint16_t) >= 256 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                                              : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, Rank, const_cast<void*>(data),
             reinterpret_cast<const cuuint64_t*>(extents.data()),
             reinterpret_cast<const cuuint64_t*>(stride_bytes.data()), box.data(), steps.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, promotion,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require<DeviceError>(status == CUDA_SUCCESS, "could not describe a [", extents[1], ", ",
                       extents[0], "] matrix to TMA: driver error ", status);
  return map;
}

}  // namespace

CUtensorMap swizzled_tensor_map(const void* data, int64_t rows, int64_t cols,
                                int64_t row_stride_bytes, int box_rows) {
  return encode_map<2>(data, {cols, rows}, {row_stride_bytes}, {box_rows});
}

CUtensorMap swizzled_tensor_map(const void* data, const std::array<int64_t, 4>& extents,
                                const std::array<int64_t, 3>& stride_bytes,
                                const std::array<int, 3>& box) {
  return encode_map<4>(data, extents, stride_bytes, box);
}

}  // namespace qmill::cuda
