// The CUDA back end's expert product. The front door has checked the arguments, and y is not empty.
#pragma once

#include "args/experts.h"
#include "cuda/device_context.h"

namespace qmill::cuda {

size_t expert_matmul_workspace_bytes(const DeviceContext& ctx, const ExpertMatmulArgs& args);
std::string describe_expert_matmul(const DeviceContext& ctx, const ExpertMatmulArgs& args);

/// `same_ids` promises that this op has already launched an expert product with these ids. That
/// lets later kernels start only once the ids are complete, so the weights can be fetched early.
void expert_matmul(const DeviceContext& ctx, const ExpertMatmulArgs& args, Workspace workspace,
                   bool same_ids);

}  // namespace qmill::cuda
