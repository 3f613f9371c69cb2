#pragma once

#include <cuda.h>

#include "cuda/device_context.h"
#include "cuda/matmul/tiles.h"
#include "plan/matmul_wgmma.h"

namespace qmill::cuda {

struct WgmmaParams : TileParams {
  CUtensorMap activations;  ///< In boxes of the plan's `box_tokens`.
  WgmmaPlan plan;
  /// Whether both activations and weights are bf16. Otherwise the activations are fp16.
  bool bf16;
  /// Whether the previous kernel is another part of the same product, beside which this one runs.
  bool joins_previous;
  /// The TMA boxes of `results` that a tile fills. If it is 0, the threads store their results
  /// directly.
  int result_stages = 0;
  CUtensorMap results{};  ///< The columns of y that this launch writes.
};

/// Instantiated for each width that a plan can have, in a file of its own.
template <int TileTokens>
void launch_wgmma_matmul(const DeviceContext& ctx, const WgmmaParams& params);

}  // namespace qmill::cuda
