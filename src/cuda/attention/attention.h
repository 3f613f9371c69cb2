// The CUDA back end's self-attention. The front door has checked the arguments and made the plan.
#pragma once

#include "args/attention.h"
#include "cuda/device_context.h"
#include "plan/attention.h"
#include "qmill/context.h"

namespace qmill::cuda {

void self_attention(const DeviceContext& ctx, const SelfAttentionArgs& args,
                    const AttentionPlan& plan, Workspace workspace);

}  // namespace qmill::cuda
