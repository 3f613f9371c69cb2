#pragma once

#include "base/divisor.h"
#include "cuda/device_context.h"
#include "cuda/matmul/operands.h"

namespace qmill::cuda {

/// Up to a tile's width of consecutive rows of prepared activations, and the expert that they use.
struct TokenTile {
  int first;
  int count;
  int expert;
};

/// The slots of a product with experts, sorted by expert. All of it is in the workspace.
struct Groups {
  int* ranks = nullptr;   ///< Of each slot, among those of its expert.
  int* starts = nullptr;  ///< Each expert's first row. They are even.
  TokenTile* tiles = nullptr;
  int* tile_count = nullptr;
  int64_t* output_offsets = nullptr;  ///< For each row, in bytes. Written with the activations.
};

struct GroupParams {
  Routing routing;
  int slots;
  Divisor step_tokens;  ///< A tile's width is a multiple of this,
  Divisor tile_steps;   ///< and at most so many times it.
  Groups groups;
};

void launch_group_slots(const DeviceContext& ctx, const GroupParams& params);

}  // namespace qmill::cuda
