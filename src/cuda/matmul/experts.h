// The CUDA back end's expert product. The front door has checked the arguments, and y is not empty.
#pragma once

#include "args/experts.h"
#include "cuda/device_context.h"

namespace qmill::cuda {

size_t expert_matmul_workspace_bytes(const DeviceContext& ctx, const ExpertMatmulArgs& args);
std::string describe_expert_matmul(const DeviceContext& ctx, const ExpertMatmulArgs& args);

/// `before` is null, or the product that last used the workspace, with the same ids. The slots that
/// it sorted may then be reused.
void expert_matmul(const DeviceContext& ctx, const ExpertMatmulArgs& args, Workspace workspace,
                   const ExpertMatmulArgs* before);

/// Enqueues all of `expert_feed_forward` as two matrix-vector kernels if it has few enough tokens,
/// and returns whether it did. If `choice` has logits, the kernels also route. `gate_up` is the
/// first product with its gate, whose results are contiguous f32.
bool stream_feed_forward(const DeviceContext& ctx, const RouteArgs& choice,
                         const ExpertFeedForwardArgs& args, const ExpertMatmulArgs& gate_up);

}  // namespace qmill::cuda
