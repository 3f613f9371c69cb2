// What the plans of the kernels for many tokens have in common.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <iosfwd>

#include "formats/tiled/shape.h"
#include "plan/matmul_shape.h"
#include "plan/tile_schedule.h"

namespace qmill {

/// A block computes `kPanelRows` rows by `tile_tokens` tokens at a time.
struct TilePlan {
  static constexpr int kPanelSlabs = 8;
  static constexpr int kPanelRows = kPanelSlabs * tiled::kSlabRows;
  static constexpr int kMaxTileTokens = 256;
  /// A wider tile is multiplied only as far as it has tokens, in multiples of this.
  static constexpr int kWidthStep = 64;

  int tile_tokens = 0;
  /// The tokens that a tile really takes, at most `tile_tokens`. They are spread evenly over the
  /// tiles, because TMA is slow to fill a box that reaches far past a tensor's end.
  int used_tokens = 0;
  int cluster = 1;        ///< One block, or two that share their activations.
  TileSchedule schedule;  ///< Its workers are clusters, and its units are tiles of the weights.
  int64_t clocks = 0;     ///< The estimated time.

  constexpr int blocks() const { return schedule.workers() * cluster; }
  constexpr int width_step() const { return std::min(tile_tokens, int{kWidthStep}); }
};

/// The clocks that a block spends on the parts of an output tile of some width.
struct TileCosts {
  int64_t unit;         ///< Multiplying 256 columns.
  int64_t store;        ///< Storing the results.
  int64_t hand_over;    ///< The latency of passing partial sums to another block.
  int64_t contributor;  ///< Adding the partial sums of one block.
  /// Reading the weights of 256 columns from memory, if no other block reads them at the same time.
  int64_t lone_read = 0;
};

/// The fastest schedule on up to `blocks` blocks. With experts it has as many token tiles as any
/// ids could need and splits none, and its clocks are those of a typical expert.
TilePlan plan_tiles(const MatmulShape& shape, int tile_tokens, int cluster, int blocks,
                    const std::function<TileCosts(int width)>& costs_of);

std::ostream& operator<<(std::ostream& out, const TilePlan& plan);

}  // namespace qmill
