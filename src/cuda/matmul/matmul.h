// The CUDA back end's product. The front door has checked the arguments, and nothing is empty.
#pragma once

#include <string>

#include "cuda/device_context.h"
#include "cuda/matmul/planes.h"
#include "qmill/matmul.h"

namespace qmill::cuda {

/// Whether the functions below take `args` with its adapter. They then need a workspace of a float
/// for each token and rank.
bool takes_adapter(const DeviceContext& ctx, const MatmulArgs& args);

size_t matmul_workspace_bytes(const DeviceContext& ctx, const MatmulArgs& args);
std::string describe_matmul(const DeviceContext& ctx, const MatmulArgs& args);

/// Whether the product takes the wgmma kernel.
bool takes_wgmma(const DeviceContext& ctx, const MatmulArgs& args);

/// Whether it streams by its own choice, but should take that kernel in a chain where another
/// product does. Such a kernel fills the multiprocessors, so nothing starts early beside it, and
/// only between two of them can one kernel add up the sums and convert them.
bool prefers_wgmma_beside_it(const DeviceContext& ctx, const MatmulArgs& args);

/// `next` is null, or the product that the caller makes next, without an adapter and on the same
/// workspace. This one may then leave its sums for that one to complete, and returns them to be
/// that one's `pending`.
Planes matmul(const DeviceContext& ctx, const MatmulArgs& args, Workspace workspace,
              const Planes& pending = {}, const MatmulArgs* next = nullptr);

void quantize_activations(const DeviceContext& ctx, const QuantizeActivationsArgs& args);

}  // namespace qmill::cuda
