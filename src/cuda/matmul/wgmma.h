#pragma once

#include <cuda.h>

#include "cuda/device_context.h"
#include "cuda/matmul/tiles.h"
#include "plan/matmul_wgmma.h"

namespace qmill::cuda {

struct WgmmaParams : TileParams {
  CUtensorMap activations;  ///< fp16, in boxes of one block's share of a cluster's tile.
  WgmmaPlan plan;
  /// Whether the previous kernel is another part of the same product, beside which this one runs.
  bool joins_previous;
};

/// Instantiated for each width that a plan can have, in a file of its own.
template <int TileTokens>
void launch_wgmma_matmul(const DeviceContext& ctx, const WgmmaParams& params);

}  // namespace qmill::cuda
