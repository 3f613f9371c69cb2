#pragma once

#include "cuda/device_context.h"
#include "cuda/matmul/operands.h"

namespace qmill::cuda {

/// Both lists are in slabs, and have the same rows.
struct RequantizeParams {
  WeightList from;
  /// Is written: weights of `kI8`, with zeros in any further columns.
  WeightList to;
};

void launch_requantize(const DeviceContext& ctx, const RequantizeParams& params);

}  // namespace qmill::cuda
