#include "plan/matmul_wgmma.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <ostream>

#include "base/require.h"
#include "formats/tiled/layout.h"

namespace qmill {
namespace {

// The kernel's costs in clocks, fitted on an H100 to Q4_K in the projections of Llama 3 8B. A unit
// is 128 rows by 256 columns.
constexpr int kUnitClocksPerToken = 19;  // The tensor cores' rate.
constexpr int kMinUnitClocks = 1050;     // Unpacking's rate.
constexpr int kUnitOverheadClocks = 300;
constexpr int kStoreClocksPerToken = 20;
constexpr int kHandOverClocks = 2000;  // Until partial sums reach another block.
constexpr int kHandOverClocksPerToken = 16;
/// A launch that runs beside another starts later, and with few tokens that matters.
constexpr int kLateStartPercent = 150;
constexpr int kMaxSplit = 16;
/// Below this, the activations are too small a share of the traffic to be worth multicasting.
constexpr int kMinClusterTokens = 128;
/// Left free, so that the kernel that prepares the next activations can start beside this one.
constexpr int kSpareSharedBytes = 2048;

int64_t unit_clocks(int tile_tokens) {
  return std::max(tile_tokens * kUnitClocksPerToken, int{kMinUnitClocks}) + kUnitOverheadClocks;
}

struct Candidate {
  int tile_tokens = 0;
  int cluster = 1;
  TileSchedule schedule{};
  int64_t clocks = std::numeric_limits<int64_t>::max();
};

/// Gives each worker whole tiles.
Candidate whole_tiles(const MatmulShape& shape, int tile_tokens, int64_t token_tiles,
                      const DeviceInfo& device) {
  const int64_t panels = shape.row_groups(WgmmaPlan::kPanelRows);
  const bool pairs =
      tile_tokens >= kMinClusterTokens && panels % 2 == 0 && device.multiprocessors > 1;
  const int cluster = pairs ? 2 : 1;
  const int64_t tiles = panels / cluster * token_tiles;
  require(tiles < (1 << 28) && shape.tokens <= (1 << 30), "matmul: ", shape.tokens,
          " tokens are too many for one call");
  const int units = static_cast<int>(ceil_div(shape.cols, tiled::kTileCols));
  const int workers = static_cast<int>(std::min<int64_t>(tiles, device.multiprocessors / cluster));
  const int64_t tile_clocks =
      units * unit_clocks(tile_tokens) + int64_t{tile_tokens} * kStoreClocksPerToken;
  return {tile_tokens, cluster,
          TileSchedule{static_cast<int>(panels / cluster), static_cast<int>(token_tiles), units,
                       workers},
          ceil_div(tiles, workers) * tile_clocks};
}

/// The fastest schedule with tiles of this width.
Candidate schedule_tiles(const MatmulShape& shape, int tile_tokens, const DeviceInfo& device) {
  Candidate best = whole_tiles(shape, tile_tokens, ceil_div(shape.tokens, tile_tokens), device);
  const int tiles = best.schedule.tiles();
  const int units = static_cast<int>(ceil_div(shape.cols, tiled::kTileCols));
  const int token_tiles = best.schedule.token_tiles();
  const int workers = device.multiprocessors / best.cluster;
  const int rest = tiles % workers;
  const int64_t unit = unit_clocks(tile_tokens);
  const int64_t store = int64_t{tile_tokens} * kStoreClocksPerToken;
  for (int split = 2; rest > 0 && split <= std::min(units, int{kMaxSplit}); ++split) {
    const int sharing = std::min(rest * split, workers);
    const int contributors = sharing % rest == 0 ? sharing / rest - 1 : ceil_div(sharing, rest);
    const int64_t clocks = tiles / workers * (units * unit + store) +
                           ceil_div(rest * units, sharing) * unit + store + kHandOverClocks +
                           int64_t{contributors + 1} * tile_tokens * kHandOverClocksPerToken;
    if (clocks >= best.clocks) continue;
    best.clocks = clocks;
    best.schedule = {tiles / token_tiles,
                     token_tiles,
                     units,
                     tiles > workers ? workers : sharing,
                     rest,
                     sharing};
  }
  return best;
}

/// The ids are not known here, so the cost is that of slots spread at random. It depends on their
/// number and the experts' alone, so the products of a feed-forward agree on the width.
Candidate schedule_experts(const MatmulShape& shape, int tile_tokens, const DeviceInfo& device) {
  const int64_t most_tiles = std::min(shape.tokens, shape.tokens / tile_tokens + shape.experts);
  Candidate candidate = whole_tiles(shape, tile_tokens, most_tiles, device);
  const double mean = static_cast<double>(shape.tokens) / shape.experts;
  double tiles = 0;  // Of an expert, over counts one deviation to either side of the mean.
  for (const double side : {-1, 0, 1})
    tiles += std::ceil((mean + side * std::sqrt(mean)) / tile_tokens);
  candidate.clocks = static_cast<int64_t>(tiles) * unit_clocks(tile_tokens);
  return candidate;
}

}  // namespace

int widest_wgmma_tile(int64_t tokens) {
  const int64_t clamped =
      std::clamp<int64_t>(tokens, WgmmaPlan::kMinTileTokens, WgmmaPlan::kMaxTileTokens);
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(clamped)));
}

int first_launch_share(const MatmulShape& first, const MatmulShape& rest,
                       const DeviceInfo& device) {
  const bool few_tokens = first.tokens <= WgmmaPlan::kMaxTileTokens / 2;
  const auto work = [&](const MatmulShape& shape) {
    int64_t sum = 0;
    for (const Weight& weight : shape.weights) {
      sum += ceil_div(weight.rows, WgmmaPlan::kPanelRows) *
             (few_tokens ? tiled::shape_of(weight.format).tile_bytes() : 1);
    }
    return sum;
  };
  const int64_t later = few_tokens ? work(rest) * kLateStartPercent / 100 : work(rest);
  return static_cast<int>(device.multiprocessors * work(first) / (work(first) + later));
}

WgmmaPlan plan_wgmma(const MatmulShape& shape, const DeviceInfo& device) {
  Candidate best;
  const auto schedule = shape.experts > 0 ? schedule_experts : schedule_tiles;
  for (int width = WgmmaPlan::kMinTileTokens; width <= widest_wgmma_tile(shape.tokens);
       width *= 2) {
    const Candidate candidate = schedule(shape, width, device);
    if (candidate.clocks < best.clocks) best = candidate;
  }
  const tiled::Shape layout = tiled::shape_of(shape.weights[0].format);
  WgmmaPlan plan{best.tile_tokens,
                 best.cluster,
                 best.schedule,
                 0,
                 layout.tile_bytes(WgmmaPlan::weight_steps(layout)) * WgmmaPlan::kPanelSlabs,
                 0,
                 layout.codebook_bytes};
  const int room =
      device.shared_bytes - WgmmaPlan::kExtraSharedBytes - kSpareSharedBytes - plan.codebook_bytes;
  // Activations come from L2 and weights from memory, so weights are fetched further ahead.
  plan.weight_stages =
      std::clamp(room / (plan.weight_stage_bytes + 2 * plan.activation_step_bytes()), 2,
                 WgmmaPlan::kMaxStages);
  plan.activation_stages = std::min(
      (room - plan.weight_stages * plan.weight_stage_bytes) / plan.activation_stage_bytes(),
      WgmmaPlan::kMaxStages);
  return plan;
}

std::ostream& operator<<(std::ostream& out, const WgmmaPlan& plan) {
  const TileSchedule& schedule = plan.schedule;
  out << "wgmma: " << schedule.tiles() << " tiles of " << plan.cluster * WgmmaPlan::kPanelRows
      << "x" << plan.tile_tokens << " on " << schedule.workers()
      << (plan.cluster > 1 ? " clusters" : " blocks");
  if (schedule.split_tiles() > 0) {
    out << ", " << schedule.split_tiles() << " split over " << schedule.split_workers();
  }
  return out;
}

}  // namespace qmill
