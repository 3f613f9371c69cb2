#include "plan/matmul_tiles.h"

#include <algorithm>
#include <cmath>
#include <ostream>

#include "base/require.h"

namespace qmill {
namespace {

constexpr int kMaxSplit = 16;

/// The expert ids are not known on the host, so this assumes that the slots are spread at random.
/// It adds up the clocks of three experts: one with the mean number of slots, and one a standard
/// deviation to either side.
template <class TileClocks>
int64_t typical_expert_clocks(const MatmulShape& shape, int tile_tokens, TileClocks tile_clocks) {
  const double mean = static_cast<double>(shape.tokens) / shape.experts;
  int64_t clocks = 0;
  for (const double side : {-1, 0, 1}) {
    const auto slots = static_cast<int64_t>(std::ceil(mean + side * std::sqrt(mean)));
    clocks += slots / tile_tokens * tile_clocks(tile_tokens);
    if (slots % tile_tokens > 0) clocks += tile_clocks(static_cast<int>(slots % tile_tokens));
  }
  return clocks;
}

}  // namespace

TilePlan plan_tiles(const MatmulShape& shape, int tile_tokens, int cluster, int blocks,
                    const std::function<TileCosts(int width)>& costs_of) {
  const int64_t rows = shape.row_groups(TilePlan::kPanelRows) / cluster;
  const int64_t columns = shape.experts > 0
                              ? std::min(shape.tokens, shape.tokens / tile_tokens + shape.experts)
                              : ceil_div(shape.tokens, tile_tokens);
  require(rows * columns < (1 << 27) && shape.tokens <= (1 << 30), "matmul: ", shape.tokens,
          " tokens are too many for one call");
  const int row_tiles = static_cast<int>(rows);
  const int token_tiles = static_cast<int>(columns);
  const int tiles = row_tiles * token_tiles;
  const int units = static_cast<int>(ceil_div(shape.cols, tiled::kTileCols));
  const int workers = blocks / cluster;
  // Each block of a cluster fetches a multiple of eight tokens, which is the swizzle's period.
  const int64_t used =
      shape.experts > 0 ? tile_tokens : round_up(ceil_div(shape.tokens, columns), 8 * cluster);
  TilePlan plan{tile_tokens,
                static_cast<int>(used),
                cluster,
                {row_tiles, token_tiles, units, std::min(tiles, workers)}};
  const auto costs_for = [&](int tokens) { return costs_of(round_up(tokens, plan.width_step())); };
  const auto whole_clocks = [&](const TileCosts& costs) {
    return units * costs.unit + costs.store;
  };
  if (shape.experts > 0) {
    plan.clocks = typical_expert_clocks(
        shape, tile_tokens, [&](int tokens) { return whole_clocks(costs_for(tokens)); });
    return plan;
  }

  const TileCosts costs = costs_for(plan.used_tokens);
  const int64_t whole = whole_clocks(costs);
  plan.clocks = ceil_div(tiles, workers) * whole;
  const int rest = tiles % workers;
  int best_sharing = 0;
  for (int split = 2; rest > 0 && split <= std::min(units, int{kMaxSplit}); ++split) {
    const int sharing = std::min(rest * split, workers);
    const bool even = sharing % rest == 0;
    const int contributors = even ? sharing / rest - 1 : ceil_div(sharing, rest);
    // Tiles that share rows reach them at different times, unless they are all cut alike.
    const int64_t unit =
        even || token_tiles == 1 ? costs.unit : std::max(costs.unit, costs.lone_read);
    const int64_t clocks = tiles / workers * whole +
                           ceil_div(int64_t{rest} * units, sharing) * unit + costs.store +
                           costs.hand_over + (contributors + 1) * costs.contributor;
    if (clocks >= plan.clocks) continue;
    plan.clocks = clocks;
    best_sharing = sharing;
  }
  if (best_sharing > 0) {
    plan.schedule = {row_tiles, token_tiles, units, tiles > workers ? workers : best_sharing,
                     rest,      best_sharing};
  }
  return plan;
}

std::ostream& operator<<(std::ostream& out, const TilePlan& plan) {
  const TileSchedule& schedule = plan.schedule;
  out << schedule.tiles() << " tiles of " << plan.cluster * TilePlan::kPanelRows << "x"
      << plan.tile_tokens << " on " << schedule.workers()
      << (plan.cluster > 1 ? " clusters" : " blocks");
  if (schedule.split_tiles() > 0)
    out << ", " << schedule.split_tiles() << " split over " << schedule.split_workers();
  return out;
}

}  // namespace qmill
