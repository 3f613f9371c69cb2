#pragma once

#include "cuda/device_context.h"
#include "qmill/norm.h"

namespace qmill::cuda {

void rms_norm(const DeviceContext& ctx, const RmsNormArgs& args);

}  // namespace qmill::cuda
