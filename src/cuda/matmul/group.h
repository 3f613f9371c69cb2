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
  int* ranks = nullptr;   ///< Each slot's index among the slots of its expert.
  int* starts = nullptr;  ///< Each expert's first row, which is even.
  TokenTile* tiles = nullptr;
  int* tile_count = nullptr;
  /// The byte offset of each row's results in y. The kernel that prepares the activations writes
  /// it.
  int64_t* output_offsets = nullptr;
};

struct GroupParams {
  Routing routing;
  int slots;
  Divisor step_tokens;  ///< A tile's width is a multiple of this many tokens.
  Divisor tile_steps;   ///< The widest tile has this many such steps.
  Groups groups;
};

void launch_group_slots(const DeviceContext& ctx, const GroupParams& params);

}  // namespace qmill::cuda
