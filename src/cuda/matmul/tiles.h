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
  WeightList weights;  ///< In panels, all of one format.
  Output out;
  float* partial_sums = nullptr;       ///< A tile for each block.
  uint32_t* flags = nullptr;           ///< One for each slab of those tiles: whether it is ready.
  uint32_t* ticket_counter = nullptr;  ///< If the schedule splits tiles.
  Groups groups{};                     ///< With experts. They replace the schedule's token tiles.
  int64_t expert_bytes = 0;
  /// If this is not 0, blocks that share a tile hand nothing over. The n-th stores its own results
  /// n times so many bytes after `out.y`.
  int64_t plane_bytes = 0;
};

}  // namespace qmill::cuda
