#pragma once

#include <cstddef>

#include "args/recurrence.h"
#include "cuda/device_context.h"

namespace qmill::cuda {

size_t rg_lru_workspace_bytes(const recurrence::RgLru& op);
void rg_lru(const DeviceContext& ctx, const recurrence::RgLru& op, void* workspace);

void causal_conv(const DeviceContext& ctx, const recurrence::CausalConv& op);

}  // namespace qmill::cuda
