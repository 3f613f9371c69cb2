#pragma once

#include <cstddef>

#include "args/sample.h"
#include "qmill/context.h"

namespace qmill {

/// Throws `InvalidArgument` for a setting out of range. `sample` cannot: they are on the device.
void check_sampling(const Sampling& sampling);

/// The size of the workspace that `sample` needs. It also serves fewer rows.
size_t sample_workspace_bytes(const Context& ctx, const SampleArgs& args);

void sample(Context& ctx, const SampleArgs& args, Workspace workspace);

}  // namespace qmill
