// The steps before and after the experts' products. The front doors have checked the arguments.
#pragma once

#include "args/experts.h"
#include "cuda/device_context.h"

namespace qmill::cuda {

/// With `shared`, each tensor has one more column than `args` says: see `route_with_shared`.
void route(const DeviceContext& ctx, const RouteArgs& args, bool shared);
void sum_experts(const DeviceContext& ctx, const ExpertSumArgs& args);

}  // namespace qmill::cuda
