// The steps before, between and after the experts' products. The front doors have checked the
// arguments.
#pragma once

#include "args/experts.h"
#include "cuda/device_context.h"

namespace qmill::cuda {

void route(const DeviceContext& ctx, const RouteArgs& args);
void gate_experts(const DeviceContext& ctx, const ExpertGateArgs& args);
void sum_experts(const DeviceContext& ctx, const ExpertSumArgs& args);

}  // namespace qmill::cuda
