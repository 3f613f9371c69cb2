// The launchers of the matmul kernels.
#pragma once

#include <cuda.h>

#include "cuda/device_context.h"
#include "cuda/matmul/operands.h"
#include "plan/matmul.h"

namespace qmill::cuda {

struct StreamParams {
  Input in;
  WeightList weights;  ///< In slabs.
  Output out;
  StreamPlan plan;
};

void launch_stream_matmul(const DeviceContext& ctx, const StreamParams& params);

struct PrepareParams {
  Input in;
  void* activations;  ///< fp16 [tokens, stride].
  int64_t stride;
  float* token_scales;  ///< What each token's sums must be multiplied by.
};

void launch_prepare_activations(const DeviceContext& ctx, const PrepareParams& params);

struct WgmmaParams {
  CUtensorMap activations;    ///< fp16, in boxes of one block's share of a cluster's tile.
  const float* token_scales;  ///< Optional, and readable up to a whole tile.
  int tokens;
  WeightList weights;  ///< In panels, all of one format.
  Output out;
  WgmmaPlan plan;
  float* partial_sums;  ///< A tile for each block.
  uint32_t* flags;      ///< One for each slab of those tiles: whether it is ready.
};

/// Instantiated for each width that a plan can have, in a file of its own.
template <int TileTokens>
void launch_wgmma_matmul(const DeviceContext& ctx, const WgmmaParams& params);

}  // namespace qmill::cuda
