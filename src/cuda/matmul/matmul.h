// The CUDA back end's product. The front door has checked the arguments, and nothing is empty.
#pragma once

#include <string>

#include "cuda/device_context.h"
#include "qmill/matmul.h"

namespace qmill::cuda {

/// Whether the functions below take `args` with its adapter. They then need a workspace of a float
/// for each token and rank.
bool takes_adapter(const DeviceContext& ctx, const MatmulArgs& args);

size_t matmul_workspace_bytes(const DeviceContext& ctx, const MatmulArgs& args);
std::string describe_matmul(const DeviceContext& ctx, const MatmulArgs& args);
void matmul(const DeviceContext& ctx, const MatmulArgs& args, Workspace workspace);

void quantize_activations(const DeviceContext& ctx, const QuantizeActivationsArgs& args);

}  // namespace qmill::cuda
