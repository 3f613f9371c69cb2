// The CUDA back end's expert product. The front door has checked the arguments, and y is not empty.
#pragma once

#include "args/experts.h"
#include "cuda/device_context.h"

namespace qmill::cuda {

size_t expert_matmul_workspace_bytes(const DeviceContext& ctx, const ExpertMatmulArgs& args);
void expert_matmul(const DeviceContext& ctx, const ExpertMatmulArgs& args, Workspace workspace);

}  // namespace qmill::cuda
