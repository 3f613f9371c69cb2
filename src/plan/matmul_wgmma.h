// How the wgmma kernel splits a product.
#pragma once

#include "plan/device_info.h"
#include "plan/matmul_tiles.h"

namespace qmill {

struct WgmmaPlan : TilePlan {
  static constexpr int kMinTileTokens = 16;
  static constexpr int kMaxStages = 16;
  /// Up to this tile width, a block leaves room for a block of the kernel that prepares
  /// activations.
  static constexpr int kMaxNarrowTokens = 64;
  /// The barriers, the queue of pieces and the worker's number.
  static constexpr int kControlBytes = kMaxStages * (7 * 8 + 32) + 8;

  /// How many steps of each slab a stage of weights holds: a tile, unless that is very large.
  static constexpr int weight_steps(tiled::Shape shape) {
    int steps = tiled::kTileSteps;
    while (shape.tile_bytes(steps) > 4608) steps /= 2;
    return steps;
  }

  /// How many steps a stage of activations holds. A stage's wgmmas are issued together, and narrow
  /// ones are too short to be worth a barrier for each step.
  static constexpr int activation_steps(int tile_tokens) { return tile_tokens <= 64 ? 2 : 1; }

  /// Whether 64 columns of a tile's 16-bit results are exactly the size of a stage of activations.
  static constexpr bool may_stage_results(int tile_tokens) {
    return activation_steps(tile_tokens) == 1;
  }

  int weight_stages = 0;
  int weight_stage_bytes = 0;
  int activation_stages = 0;
  int codebook_copies = 0;
  int codebook_bytes = 0;  ///< The size of all copies of the codebook.
  int box_tokens = 0;      ///< The tokens of one TMA copy.

  constexpr int turn_tokens() const { return cluster * box_tokens; }
  constexpr int activation_step_bytes() const { return tile_tokens * tiled::kStepCols * 2; }
  constexpr int activation_stage_bytes() const {
    return activation_steps(tile_tokens) * activation_step_bytes();
  }
  constexpr int shared_bytes() const {
    return weight_stages * weight_stage_bytes + activation_stages * activation_stage_bytes() +
           codebook_bytes + kControlBytes;
  }
};

/// The weights of `shape` have one format.
WgmmaPlan plan_wgmma(const MatmulShape& shape, const DeviceInfo& device);

/// How many of the multiprocessors to give `first`, if `rest` runs beside it on the others.
int first_launch_share(const MatmulShape& first, const MatmulShape& rest, const DeviceInfo& device);

/// The widest tile that a plan for this many tokens can have.
int widest_wgmma_tile(int64_t tokens);

}  // namespace qmill
