#pragma once

#include <cuda.h>

#include "cuda/device_context.h"
#include "cuda/matmul/group.h"
#include "plan/matmul_wgmma.h"

namespace qmill::cuda {

struct WgmmaParams {
  CUtensorMap activations;    ///< fp16, in boxes of one block's share of a cluster's tile.
  const float* token_scales;  ///< Optional, and readable a whole tile past the last row.
  int tokens;
  WeightList weights;  ///< In panels, all of one format.
  Output out;
  WgmmaPlan plan;
  float* partial_sums;  ///< A tile for each block.
  uint32_t* flags;      ///< One for each slab of those tiles: whether it is ready.
  /// Whether the previous kernel is another part of the same product, beside which this one runs.
  bool joins_previous = false;
  Groups groups{};  ///< With experts. They replace the schedule's token tiles.
  int64_t expert_bytes = 0;
};

/// Instantiated for each width that a plan can have, in a file of its own.
template <int TileTokens>
void launch_wgmma_matmul(const DeviceContext& ctx, const WgmmaParams& params);

template <int TileTokens = WgmmaPlan::kMinTileTokens>
void launch_planned_wgmma_matmul(const DeviceContext& ctx, const WgmmaParams& params) {
  if constexpr (TileTokens < WgmmaPlan::kMaxTileTokens) {
    if (params.plan.tile_tokens > TileTokens) {
      return launch_planned_wgmma_matmul<2 * TileTokens>(ctx, params);
    }
  }
  launch_wgmma_matmul<TileTokens>(ctx, params);
}

}  // namespace qmill::cuda
