// The CUDA back end's ops on logits. The front doors have checked the arguments.
#pragma once

#include "args/logits.h"
#include "cuda/device_context.h"

namespace qmill::cuda {

void edit_logits(const DeviceContext& ctx, const EditLogitsArgs& args);
void mask_logits(const DeviceContext& ctx, const MaskLogitsArgs& args);
void log_probabilities(const DeviceContext& ctx, const LogprobArgs& args);

}  // namespace qmill::cuda
