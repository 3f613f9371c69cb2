#pragma once

#include "cuda/device_context.h"
#include "cuda/matmul/tiles.h"
#include "plan/matmul_int8.h"

namespace qmill::cuda {

struct Int8Params : TileParams {
  /// Rows of `tiled::Int8Record`s, or for dense weights of fp16 values in whole runs of eight.
  const std::byte* activations;
  int64_t stride;     ///< In bytes.
  int64_t row_bytes;  ///< What may be read of a row.
  Int8Plan plan;
};

void launch_int8_matmul(const DeviceContext& ctx, const Int8Params& params);

}  // namespace qmill::cuda
