#pragma once

#include "cuda/device_context.h"
#include "cuda/matmul/operands.h"

namespace qmill::cuda {

/// Both lists are in slabs, and have the same rows.
struct RequantizeParams {
  WeightList from;
  /// The `kI8` weights that the kernel writes. Columns beyond those of `from` get zeros.
  WeightList to;
};

void launch_requantize(const DeviceContext& ctx, const RequantizeParams& params);

}  // namespace qmill::cuda
