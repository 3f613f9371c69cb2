// What the two kernels for many tokens have in common. Both compute a panel of rows by a tile of
// tokens at a time, with one slab of the panel for each warp, and follow a `TileSchedule`.
#pragma once

#include "cuda/matmul/group.h"
#include "plan/matmul_tiles.h"

namespace qmill::cuda {

struct TileParams {
  /// The widest tiles that may have `plane_bytes`. Wider ones have no register to spare.
  static constexpr int kMostPlaneTokens = 128;

  const float* token_scales;  ///< Optional, and readable a whole tile past the last row.
  int tokens;
  WeightList weights;  ///< The weights, all of one format, in groups of one panel.
  Output out;
  float* partial_sums = nullptr;       ///< Room for one output tile for each block.
  uint32_t* flags = nullptr;           ///< Whether each slab of `partial_sums` is ready.
  uint32_t* ticket_counter = nullptr;  ///< Null unless the schedule splits tiles.
  Groups groups{};  ///< With experts, its tiles replace the schedule's token tiles.
  int64_t expert_bytes = 0;
  /// If this is not 0, the blocks that split a tile do not exchange sums. The n-th of them stores
  /// its partial results at `out.y + n * plane_bytes`, for the next kernel to add up.
  int64_t plane_bytes = 0;
};

}  // namespace qmill::cuda
