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
  /// How many of those a tile takes. The tokens are spread evenly, because the copy engine is slow
  /// to fill a box that reaches far past a tensor's end.
  int used_tokens = 0;
  int cluster = 1;        ///< One block, or two that share their activations.
  TileSchedule schedule;  ///< Its workers are clusters, and its units tiles of the weights.
  int64_t clocks = 0;     ///< An estimate.

  constexpr int blocks() const { return schedule.workers() * cluster; }
  constexpr int width_step() const { return std::min(tile_tokens, int{kWidthStep}); }
};

/// What a kernel's block spends on a tile of some width, in clocks.
struct TileCosts {
  int64_t unit;         ///< On 256 columns of a tile.
  int64_t store;        ///< On a tile's results.
  int64_t hand_over;    ///< Until partial sums reach another block,
  int64_t contributor;  ///< and on each block's.
  /// On reading a unit's weights from memory, while every other block reads others.
  int64_t lone_read = 0;
};

/// The fastest schedule on up to `blocks` blocks. With experts it has as many token tiles as any
/// ids could need and splits none, and its clocks are those of a typical expert.
TilePlan plan_tiles(const MatmulShape& shape, int tile_tokens, int cluster, int blocks,
                    const std::function<TileCosts(int width)>& costs_of);

std::ostream& operator<<(std::ostream& out, const TilePlan& plan);

}  // namespace qmill
