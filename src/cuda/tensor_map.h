#pragma once

#include <cuda.h>

#include <cstdint>

namespace qmill::cuda {

/// Describes a matrix of 16-bit values to the copy engine. A copy fetches `box_rows` rows of 64
/// values under the 128-byte swizzle, with zeros for whatever lies outside the matrix.
///
/// `data` and `row_stride_bytes` are multiples of 16; `box_rows` is at most 256.
CUtensorMap swizzled_tensor_map(const void* data, int64_t rows, int64_t cols,
                                int64_t row_stride_bytes, int box_rows);

/// The same for a contiguous [matrices, rows, cols] stack. A copy fetches `rows` rows, and those
/// that lie outside its own matrix are zeros.
CUtensorMap swizzled_stack_map(const void* data, int64_t matrices, int rows, int64_t cols);

}  // namespace qmill::cuda
