#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

namespace qmill::cuda {

/// A TMA tensor map for a matrix of 16-bit values. A copy moves `box_rows` rows of 64 values under
/// the 128-byte swizzle. Outside the matrix, it reads zeros and writes nothing.
///
/// `data` and `row_stride_bytes` are multiples of 16; `box_rows` is at most 256.
CUtensorMap swizzled_tensor_map(const void* data, int64_t rows, int64_t cols,
                                int64_t row_stride_bytes, int box_rows);

/// The same for four axes, from the contiguous one outwards. `stride_bytes` and `box` are those of
/// the last three, and the box's rows land in shared memory in that order.
CUtensorMap swizzled_tensor_map(const void* data, const std::array<int64_t, 4>& extents,
                                const std::array<int64_t, 3>& stride_bytes,
                                const std::array<int, 3>& box);

}  // namespace qmill::cuda
