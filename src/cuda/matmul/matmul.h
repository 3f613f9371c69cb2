// The CUDA back end's matmul. The front door has checked the arguments.
#pragma once

#include <string>

#include "cuda/device_context.h"
#include "qmill/matmul.h"

namespace qmill::cuda {

size_t matmul_workspace_bytes(const DeviceContext& ctx, const MatmulArgs& args);
std::string describe_matmul(const DeviceContext& ctx, const MatmulArgs& args);
void matmul(const DeviceContext& ctx, const MatmulArgs& args, Workspace workspace);

}  // namespace qmill::cuda
