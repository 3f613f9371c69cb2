#pragma once

#include "cuda/matmul/wgmma.h"

namespace qmill::cuda {

/// The weights are in pairs of columns: see plan/matmul_wgmma8.h.
void launch_wgmma8_matmul(const DeviceContext& ctx, const WgmmaParams& params);

}  // namespace qmill::cuda
