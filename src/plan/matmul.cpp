#include "plan/matmul.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <optional>
#include <ostream>
#include <utility>

#include "base/integer.h"
#include "base/require.h"
#include "formats/tiled/layout.h"

namespace qmill {
namespace {

// The tuned constants were measured on an H100, over the projections of Llama 3 8B.

/// The most slabs whose partial sums a streaming block keeps. Larger weights get more blocks.
constexpr int kMaxBlockSlabs = 16;
constexpr int kMinSlots = 2;
constexpr int kMaxSlots = 4;
constexpr int kStreamWarps = 16;
/// Streaming yields to wgmma when its activations leave less than this for weights in flight.
constexpr int kMinRingBytes = 32 * 1024;

// The wgmma kernel's costs, in clocks. A unit is 128 rows by 256 columns.
constexpr int kUnitClocksPerToken = 16;  // The tensor cores' rate.
constexpr int kMinUnitClocks = 1100;     // Unpacking's rate.
constexpr int kUnitOverheadClocks = 150;
constexpr int kStoreClocksPerToken = 12;
constexpr int kHandOverClocks = 2500;  // Until partial sums reach another block.
constexpr int kHandOverClocksPerToken = 12;
constexpr int kMaxSplit = 16;
/// Below this, the activations are too small a share of the traffic to be worth multicasting.
constexpr int kMinClusterTokens = 128;

/// Half a multiprocessor's shared memory, of which each block pays 1 KB to the system.
int half_of_shared(const DeviceInfo& device) { return (device.shared_bytes - 1024) / 2; }

/// The weights' rows, each weight's rounded up, in groups of `rows`.
int64_t row_groups(const MatmulShape& shape, int rows) {
  int64_t groups = 0;
  for (const Weight& weight : shape.weights) groups += ceil_div(weight.rows, rows);
  return groups;
}

int largest_tile_bytes(const MatmulShape& shape) {
  int most = 0;
  for (const Weight& w : shape.weights)
    most = std::max(most, tiled::shape_of(w.format).tile_bytes());
  return most;
}

/// Fits as many warps and slots as it can into `budget` bytes of shared memory.
std::optional<StreamPlan> fit_stream(const MatmulShape& shape, int group_tokens, int budget,
                                     const DeviceInfo& device) {
  const int64_t slabs = row_groups(shape, tiled::kSlabRows);
  const int64_t tiles = ceil_div(shape.cols, tiled::kTileCols);
  // One wave of blocks streams best, and the results of one token take little room.
  const int64_t most_slabs = group_tokens == 1 ? 4 * kMaxBlockSlabs : kMaxBlockSlabs;
  const int64_t waves = ceil_div(slabs, most_slabs * device.multiprocessors);
  const int64_t blocks = std::min(slabs, waves * device.multiprocessors);
  const int64_t block_slabs = ceil_div(slabs, blocks);
  const int64_t token_groups = ceil_div(shape.tokens, group_tokens);

  const int64_t activations =
      group_tokens * (tiles * tiled::kTileCols + StreamPlan::kRowPadding) * 2;
  const int64_t scales = (tiles + 1) * StreamPlan::kMaxTokens * 4;
  const int64_t squares = tiles * StreamPlan::kMaxTokens * 8;
  const int64_t sums = (block_slabs + StreamPlan::kMaxWarps) * group_tokens * tiled::kSlabRows * 4;
  const int64_t row_scales = block_slabs * tiled::kSlabRows * 4;
  const int barriers = StreamPlan::kMaxWarps * kMaxSlots * 8;
  const int slot_bytes = largest_tile_bytes(shape);
  const int64_t room = budget - (activations + scales + squares + sums + row_scales + barriers);
  const int64_t all_slots = room / slot_bytes;
  if (all_slots < kMinSlots || blocks * token_groups > std::numeric_limits<int>::max()) return {};

  // No more warps than get work, and no more slots than a warp has tiles.
  const int64_t work = block_slabs * tiles;
  const int64_t warp_tiles = ceil_div(work, std::min<int64_t>(all_slots / kMinSlots, kStreamWarps));
  const int64_t warps = ceil_div(work, warp_tiles);
  StreamPlan plan{
      .blocks = static_cast<int>(blocks),
      .token_groups = static_cast<int>(token_groups),
      .group_tokens = group_tokens,
      .warps = static_cast<int>(warps),
      .slots = static_cast<int>(std::min<int64_t>({all_slots / warps, warp_tiles, kMaxSlots})),
      .slot_bytes = slot_bytes,
      .shared = {}};
  int end = plan.warps * plan.slots * slot_bytes;
  const auto take = [&](int64_t bytes) {
    return std::exchange(end, end + static_cast<int>(bytes));
  };
  plan.shared = {take(activations), take(scales),   take(squares), take(sums),
                 take(row_scales),  take(barriers), take(0)};
  return plan;
}

/// A plan that reads the weights once and keeps enough of them in flight, if there is one.
std::optional<StreamPlan> fit_stream_well(const MatmulShape& shape, int group_tokens, int budget,
                                          const DeviceInfo& device) {
  if (!fit_stream(shape, group_tokens, budget - kMinRingBytes, device)) return {};
  return fit_stream(shape, group_tokens, budget, device);
}

StreamPlan best_stream(const MatmulShape& shape, const DeviceInfo& device) {
  const int most = static_cast<int>(std::min<int64_t>(shape.tokens, StreamPlan::kMaxTokens));
  if (device.dependent_launch) {
    if (auto plan = fit_stream_well(shape, most, half_of_shared(device), device)) return *plan;
  }
  for (int tokens = most; tokens > 1; --tokens) {
    if (auto plan = fit_stream_well(shape, tokens, device.shared_bytes, device)) return *plan;
  }
  if (auto plan = fit_stream(shape, 1, device.shared_bytes, device)) return *plan;
  fail("matmul: ", shape.tokens, " tokens of ", shape.cols,
       " columns are too large for the streaming kernel on this GPU");
}

int widest_tile(int64_t tokens) {
  const int64_t clamped =
      std::clamp<int64_t>(tokens, WgmmaPlan::kMinTileTokens, WgmmaPlan::kMaxTileTokens);
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(clamped)));
}

struct Candidate {
  int tile_tokens = 0;
  int cluster = 1;
  TileSchedule schedule{};
  int64_t clocks = std::numeric_limits<int64_t>::max();
};

/// The fastest schedule with tiles of this width.
Candidate schedule_tiles(const MatmulShape& shape, int tile_tokens, const DeviceInfo& device) {
  const int64_t panels = row_groups(shape, WgmmaPlan::kPanelRows);
  const int cluster = tile_tokens >= kMinClusterTokens && panels % 2 == 0 ? 2 : 1;
  const int64_t row_tiles = panels / cluster;
  const int64_t token_tiles = ceil_div(shape.tokens, tile_tokens);
  const int64_t tiles = row_tiles * token_tiles;
  require(tiles < (1 << 28) && shape.tokens < (1 << 30), "matmul: ", shape.tokens,
          " tokens are too many for one call");
  const int units = static_cast<int>(ceil_div(shape.cols, tiled::kTileCols));
  const int workers = device.multiprocessors / cluster;

  const int64_t unit =
      std::max(tile_tokens * kUnitClocksPerToken, int{kMinUnitClocks}) + kUnitOverheadClocks;
  const int64_t store = int64_t{tile_tokens} * kStoreClocksPerToken;
  const int64_t whole = units * unit + store;
  Candidate best{
      tile_tokens, cluster,
      TileSchedule{static_cast<int>(row_tiles), static_cast<int>(token_tiles), units,
                   static_cast<int>(std::min<int64_t>(tiles, workers)), static_cast<int>(tiles), 0},
      ceil_div(tiles, workers) * whole};

  const int rest = static_cast<int>(tiles % workers);
  for (int split = 2; rest > 0 && split <= std::min(units, int{kMaxSplit}); ++split) {
    const int sharing = std::min(rest * split, workers);
    const int contributors = sharing % rest == 0 ? sharing / rest - 1 : ceil_div(sharing, rest);
    const int64_t clocks = tiles / workers * whole + ceil_div(rest * units, sharing) * unit +
                           store + kHandOverClocks +
                           int64_t{contributors + 1} * tile_tokens * kHandOverClocksPerToken;
    if (clocks >= best.clocks) continue;
    best.clocks = clocks;
    best.schedule.workers = tiles > workers ? workers : sharing;
    best.schedule.whole_tiles = static_cast<int>(tiles - rest);
    best.schedule.split_workers = sharing;
  }
  return best;
}

}  // namespace

WgmmaPlan plan_wgmma(const MatmulShape& shape, const DeviceInfo& device) {
  Candidate best;
  for (int width = widest_tile(shape.tokens); width >= WgmmaPlan::kMinTileTokens; width /= 2) {
    const Candidate candidate = schedule_tiles(shape, width, device);
    if (candidate.clocks < best.clocks) best = candidate;
  }
  const tiled::Shape layout = tiled::shape_of(shape.weights[0].format);
  const int slab_bytes = layout.tile_bytes(WgmmaPlan::stage_steps(layout));
  WgmmaPlan plan{
      best.tile_tokens, best.cluster, best.schedule, 0, slab_bytes * WgmmaPlan::kPanelSlabs, 0};
  const int room =
      (WgmmaPlan::shares_multiprocessor(layout, plan.tile_tokens) ? half_of_shared(device)
                                                                  : device.shared_bytes) -
      WgmmaPlan::kExtraSharedBytes;
  // Activations come from L2 and weights from memory, so weights are fetched further ahead.
  plan.weight_stages =
      std::clamp(room / (plan.weight_stage_bytes + 2 * plan.activation_stage_bytes()), 2,
                 WgmmaPlan::kMaxStages);
  plan.activation_stages = std::min(
      (room - plan.weight_stages * plan.weight_stage_bytes) / plan.activation_stage_bytes(),
      WgmmaPlan::kMaxStages);
  return plan;
}

WgmmaWorkspace::WgmmaWorkspace(const MatmulShape& shape, const DeviceInfo& device)
    : activation_stride(round_up(shape.cols, tiled::kStepCols)),
      token_scales(round_up(shape.tokens * activation_stride * 2, 256)),
      partial_sums(token_scales +
                   round_up(shape.tokens, WgmmaPlan::kMaxTileTokens) * sizeof(float)),
      bytes(partial_sums + sizeof(float) * device.multiprocessors * WgmmaPlan::kPanelRows *
                               widest_tile(shape.tokens)) {}

std::optional<StreamPlan> plan_stream(const MatmulShape& shape, MatmulPath path,
                                      const DeviceInfo& device) {
  if (path == MatmulPath::kStream || !device.hopper) return best_stream(shape, device);
  if (path == MatmulPath::kWgmma || shape.tokens > StreamPlan::kMaxTokens) return {};
  return fit_stream_well(shape, static_cast<int>(shape.tokens), half_of_shared(device), device);
}

std::ostream& operator<<(std::ostream& out, const StreamPlan& plan) {
  out << "stream: " << plan.blocks << " blocks of " << plan.warps << " warps, " << plan.slots
      << " tiles in flight each";
  if (plan.token_groups > 1) {
    out << ", for each of " << plan.token_groups << " groups of " << plan.group_tokens << " tokens";
  }
  return out;
}

std::ostream& operator<<(std::ostream& out, const WgmmaPlan& plan) {
  const TileSchedule& schedule = plan.schedule;
  out << "wgmma: " << schedule.tiles() << " tiles of " << plan.cluster * WgmmaPlan::kPanelRows
      << "x" << plan.tile_tokens << " on " << schedule.workers
      << (plan.cluster > 1 ? " clusters" : " blocks");
  if (schedule.split_workers > 0) {
    out << ", " << schedule.tiles() - schedule.whole_tiles << " split over "
        << schedule.split_workers;
  }
  return out;
}

}  // namespace qmill
