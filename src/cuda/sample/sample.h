// The CUDA back end's sampling. The front door has checked the arguments.
#pragma once

#include <cstddef>

#include "args/sample.h"
#include "cuda/device_context.h"
#include "qmill/context.h"

namespace qmill::cuda {

size_t sample_workspace_bytes(const SampleArgs& args);
void sample(const DeviceContext& ctx, const SampleArgs& args, Workspace workspace);

}  // namespace qmill::cuda
