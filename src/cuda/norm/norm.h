#pragma once

#include "args/norm.h"
#include "cuda/device_context.h"
#include "qmill/norm.h"

namespace qmill::cuda {

void rms_norm(const DeviceContext& ctx, const RmsNormArgs& args);
void add_normed_sum(const DeviceContext& ctx, const AddNormedSumArgs& args);

}  // namespace qmill::cuda
