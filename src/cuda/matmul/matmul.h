// The CUDA back end's product. The front door has checked the arguments, and nothing is empty.
#pragma once

#include <string>

#include "cuda/device_context.h"
#include "cuda/matmul/planes.h"
#include "qmill/matmul.h"

namespace qmill::cuda {

/// Whether the functions below can run `args` together with its LoRA adapter. They then need a
/// workspace of tokens x rank floats.
bool takes_adapter(const DeviceContext& ctx, const MatmulArgs& args);

size_t matmul_workspace_bytes(const DeviceContext& ctx, const MatmulArgs& args);
std::string describe_matmul(const DeviceContext& ctx, const MatmulArgs& args);

/// Whether the product takes the wgmma kernel.
bool takes_wgmma(const DeviceContext& ctx, const MatmulArgs& args);

/// Whether the product should take the wgmma kernel if another product of its chain does, even if
/// the streaming kernel would be faster for it alone. A wgmma kernel fills the multiprocessors, so
/// a streaming kernel cannot start early beside it. Also, the kernel of reduce.cu can add up
/// split-K results and convert them only between two wgmma kernels.
bool prefers_wgmma_beside_it(const DeviceContext& ctx, const MatmulArgs& args);

/// `next` is null, or the product that the caller enqueues next, without an adapter and on the same
/// workspace. This product may then leave its split-K partial results for that one to add up. It
/// returns them, and the caller passes them to the next call as `pending`.
Planes matmul(const DeviceContext& ctx, const MatmulArgs& args, Workspace workspace,
              const Planes& pending = {}, const MatmulArgs* next = nullptr);

void quantize_activations(const DeviceContext& ctx, const QuantizeActivationsArgs& args);

}  // namespace qmill::cuda
