// What the two kernels for many tokens have in common. Both compute a panel of rows by a tile of
// tokens at a time, with one slab of the panel for each warp, and follow a `TileSchedule`.
#pragma once

#include "cuda/matmul/group.h"
#include "plan/matmul_tiles.h"

namespace qmill::cuda {

struct TileParams {
  const float* token_scales;  ///< Optional, and readable a whole tile past the last row.
  int tokens;
  WeightList weights;  ///< In panels, all of one format.
  Output out;
  float* partial_sums = nullptr;       ///< A tile for each block.
  uint32_t* flags = nullptr;           ///< One for each slab of those tiles: whether it is ready.
  uint32_t* ticket_counter = nullptr;  ///< If the schedule splits tiles.
  Groups groups{};                     ///< With experts. They replace the schedule's token tiles.
  int64_t expert_bytes = 0;
};

}  // namespace qmill::cuda
