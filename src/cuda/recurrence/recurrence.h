#pragma once

#include <cstddef>

#include "args/recurrence.h"
#include "cuda/device_context.h"

namespace qmill::cuda {

size_t rg_lru_workspace_bytes(const recurrence::RgLru& op);
void rg_lru(const DeviceContext& ctx, const recurrence::RgLru& op, void* workspace);

size_t gated_delta_rule_workspace_bytes(const recurrence::GatedDeltaRule& op);
void gated_delta_rule(const DeviceContext& ctx, const recurrence::GatedDeltaRule& op,
                      void* workspace);

void causal_conv(const DeviceContext& ctx, const recurrence::CausalConv& op);

/// Enqueues both ops as one kernel, if their shapes allow that, and returns whether it did.
bool convolve_and_step(const DeviceContext& ctx, const recurrence::CausalConv& conv,
                       const recurrence::GatedDeltaRule& op);

}  // namespace qmill::cuda
