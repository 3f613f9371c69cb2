// Python's callers name no context, so each thread has one for every device and stream it uses.
#pragma once

#include <cstddef>
#include <functional>

#include "qmill/context.h"

namespace qmill::bindings {

/// The calling thread's context for `device`, on the stream that is current in the framework whose
/// tensors are being passed. It may be created while that stream is captured.
Context& current_context(Device device);

/// Runs `op` with a workspace from the framework whose tensors are being passed. Its allocator
/// knows the current stream and any graph being captured. A framework that lends no allocator
/// lends no stream either, so the op has then finished when this returns.
void run_op(Context& ctx, size_t workspace_bytes, const std::function<void(Workspace)>& op);

}  // namespace qmill::bindings
