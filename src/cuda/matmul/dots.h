#pragma once

#include "cuda/device_context.h"
#include "cuda/matmul/operands.h"
#include "plan/matmul_dots.h"

namespace qmill::cuda {

struct DotsParams {
  Input in;
  WeightList weights;  ///< The weights, in groups of two rows.
  Output out;
  DotsPlan plan;
};

void launch_dots(const DeviceContext& ctx, const DotsParams& params);

}  // namespace qmill::cuda
