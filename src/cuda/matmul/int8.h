#pragma once

#include "cuda/device_context.h"
#include "cuda/matmul/tiles.h"
#include "plan/matmul_int8.h"

namespace qmill::cuda {

struct Int8Params : TileParams {
  /// Rows of `tiled::Int8Record`s. For dense weights, they are rows of fp16 values in whole groups
  /// of eight.
  const std::byte* activations;
  int64_t stride;     ///< In bytes.
  int64_t row_bytes;  ///< The bytes of a row that may be read.
  Int8Plan plan;
};

void launch_int8_matmul(const DeviceContext& ctx, const Int8Params& params);

}  // namespace qmill::cuda
