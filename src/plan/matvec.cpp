#include "plan/matvec.h"

#include <algorithm>
#include <limits>
#include <ostream>
#include <utility>

#include "base/require.h"
#include "formats/tiled/layout.h"
#include "plan/rings.h"

namespace qmill {
namespace {

static_assert(MatvecPlan::kWarps == Rings::kWarps);
using Work = MatvecPlan::Work;

/// A run of up to so many tiles is short: most of its kernel's time goes into starting and ending.
constexpr int kShortRunTiles = 6;
/// The turns in which a kernel with short runs prefetches the next kernel's weight while it waits.
/// They add up to 17 MB, which an H100's memory delivers during attention over a short context.
constexpr int kPrefetchTurns = 4;
/// The bytes that a block requests in 100 clocks while its warps take turns. That is three quarters
/// of its share of the memory bandwidth.
constexpr int kTurnBytesPer100Clocks = 900;

/// How the product is cut into groups of blocks, whatever their number and size.
struct Groups {
  Groups(const MatmulShape& shape, const ExpertUses& experts)
      : work(shape.experts == 0 ? Work::kWeights
             : experts.summed   ? Work::kSum
                                : Work::kSlots),
        uses(experts.summed || (experts.inputs == 1 && experts.used <= MatvecPlan::kMaxUses)
                 ? experts.used
                 : 1),
        summed(experts.summed ? uses : 1),
        count(shape.tokens / uses),
        slabs(shape.row_groups(tiled::kSlabRows)),
        slab_tiles(ceil_div(shape.cols, tiled::kTileCols)),
        outputs(slabs * uses / summed) {}

  Work work;
  int uses;
  int summed;
  int64_t count;
  int64_t slabs;
  int64_t slab_tiles;
  int64_t outputs;  ///< The slabs of results of each group.
};

/// Offers the plan in which a group has `blocks` blocks of `budget` bytes, if that fits.
bool offer(Cheapest<MatvecPlan>& cheapest, const MatmulShape& shape, const ExpertUses& experts,
           int64_t blocks, int budget, const DeviceInfo& device) {
  const Groups groups(shape, experts);
  const int64_t outputs = ceil_div(groups.outputs, blocks);
  const int64_t strips = outputs * groups.summed;
  const int64_t input_tiles = groups.summed * groups.slab_tiles;
  const int64_t activations = input_tiles * tiled::kTileCols * 2;
  const int64_t partial_sums = (strips + MatvecPlan::kWarps) * tiled::kSlabRows * 4;
  const int64_t row_scales = strips * tiled::kSlabRows * 4;
  const int64_t descriptions = outputs * MatvecPlan::kOutputBytes;
  const int64_t room =
      budget - (activations + partial_sums + row_scales + descriptions + MatvecPlan::kChoicesBytes +
                input_tiles * 12 + Rings::kBarrierBytes);
  const auto rings = fit_rings(shape.weights, strips * groups.slab_tiles,
                               largest_tile_bytes(shape.weights), room, Rings::kMaxSlots, device);
  constexpr int kMost = std::numeric_limits<int>::max() / 2;
  if (!rings || strips > MatvecPlan::kMaxStrips || rings->run_tiles > MatvecPlan::kMaxRunTiles ||
      blocks * groups.count > kMost || groups.outputs > kMost) {
    return false;
  }

  const bool dense = groups.work == Work::kWeights;
  const bool leaves_room = budget < device.shared_bytes;
  const bool is_short = rings->run_tiles <= kShortRunTiles;
  // All slots are filled at once if the experts are known late, or if the run is so short that its
  // reads hardly delay the activations.
  const int early_slots =
      !dense || rings->run_tiles <= kShortRunTiles / 2 ? rings->slots : ceil_div(rings->slots, 2);
  int end = rings->bytes();
  const auto take = [&](int64_t bytes) {
    return std::exchange(end, end + static_cast<int>(bytes));
  };
  const MatvecPlan plan{
      .work = groups.work,
      .groups = static_cast<int>(groups.count),
      .token_groups = Divisor(experts.used / groups.uses),
      .group_blocks = Divisor(static_cast<int>(blocks)),
      .grid = std::max(static_cast<int>(blocks * groups.count),
                       device.dependent_launch ? device.multiprocessors : 0),
      .uses = groups.uses,
      .inputs = Divisor(experts.inputs),
      .summed = Divisor(groups.summed),
      .slabs = Divisor(static_cast<int>(groups.slabs)),
      .outputs = static_cast<int>(outputs),
      .full_blocks = static_cast<int>(groups.outputs - (outputs - 1) * blocks),
      .slab_tiles = Divisor(static_cast<int>(groups.slab_tiles)),
      .run_tiles = Divisor(rings->run_tiles),
      .warps = rings->warps,
      .slots = rings->slots,
      .slot_bytes = rings->slot_bytes,
      .table_copies = rings->table_copies,
      .early_slots = early_slots,
      .turns = dense && leaves_room
                   ? early_slots + (is_short && shape.prefetches ? kPrefetchTurns : 0)
                   : 0,
      .turn_clocks = rings->slot_bytes * 100 / kTurnBytesPer100Clocks,
      .hold_tiles = dense && !shape.prefetches ? rings->hold_tiles(groups.outputs, blocks) : 0,
      .shared = {take(rings->table_bytes), take(activations), take(partial_sums), take(row_scales),
                 take(descriptions), take(MatvecPlan::kChoicesBytes), take(input_tiles * 8),
                 take(Rings::kBarrierBytes),
                 take(int64_t{rings->warps} * rings->slots * Rings::kBarrierBytes),
                 take(input_tiles * 4)},
      .shared_bytes = budget};
  cheapest.offer(plan, estimate_ns(shape, *rings,
                                   {.blocks = blocks * groups.count,
                                    .activation_bytes = activations,
                                    .leaves_room = leaves_room},
                                   device));
  return true;
}

/// The candidates take half of a multiprocessor or all, in the fewest waves of blocks that fit.
std::optional<MatvecPlan> cheapest_plan(const MatmulShape& shape, const ExpertUses& experts,
                                        const DeviceInfo& device) {
  const Groups groups(shape, experts);
  if (groups.uses > MatvecPlan::kMaxUses) return {};
  const int64_t wave = std::max<int64_t>(device.multiprocessors / groups.count, 1);
  Cheapest<MatvecPlan> cheapest;
  for (const int budget : {device.half_shared_bytes(), device.shared_bytes}) {
    if (budget < device.shared_bytes && !device.dependent_launch) continue;
    for (int64_t waves = 1;; waves += ceil_div(waves, 4)) {
      const int64_t blocks = std::min(waves * wave, groups.outputs);
      // Dense weights that need several waves are for the streaming kernel, whose runs have no
      // limit.
      if (offer(cheapest, shape, experts, blocks, budget, device) || blocks == groups.outputs ||
          shape.experts == 0)
        break;
    }
    // So are those that would leave the next kernel no room, where a pair of its blocks may.
    if (shape.experts == 0 && !cheapest.plan()) break;
  }
  return cheapest.plan();
}

}  // namespace

std::optional<MatvecPlan> plan_matvec(const MatmulShape& shape, const ExpertUses& uses,
                                      MatmulPath path, const DeviceInfo& device) {
  if (path != MatmulPath::kAuto && path != MatmulPath::kStream) return {};
  if (shape.experts == 0)
    return shape.tokens == 1 ? cheapest_plan(shape, uses, device) : std::nullopt;
  // Sorting the slots pays once they outnumber the experts.
  if (path == MatmulPath::kAuto && shape.tokens > shape.experts) return {};
  const auto plan = cheapest_plan(shape, uses, device);
  require(plan || path == MatmulPath::kAuto, "expert_matmul: experts of ", shape.cols,
          " columns are too large for the streaming kernel on this GPU");
  return plan;
}

std::ostream& operator<<(std::ostream& out, const MatvecPlan& plan) {
  out << "stream one token: " << plan.group_blocks.value() << " blocks of " << plan.warps
      << " warps x " << plan.slots << " slots in " << plan.shared_bytes / 1024 << " KB";
  if (plan.table_copies > 1) out << ", " << plan.table_copies << " copies of each table";
  if (plan.groups > 1) out << ", for each of " << plan.groups << " groups";
  return out;
}

}  // namespace qmill
