#include "plan/matmul_stream.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <ostream>
#include <utility>

#include "base/require.h"
#include "formats/tiled/layout.h"
#include "plan/rings.h"
#include "plan/table_copies.h"

namespace qmill {
namespace {

static_assert(StreamPlan::kWarps == Rings::kWarps &&
              StreamPlan::kBarrierBytes == Rings::kBarrierBytes);

/// The limits on a block's partial sums: its slabs times its tokens, and its slabs. Larger weights
/// get more blocks. On Turing the limits are a quarter of these, or the sums would fill shared
/// memory.
constexpr int kMaxBlockSums = 512;
constexpr int kMaxBlockSlabs = 128;
/// The most slabs of an adapter's first matrix. Each takes a multiprocessor from the main product.
constexpr int kMaxAdapterSlabs = 12;
/// The bytes of the next product's weight that a product prefetches. That is about what memory can
/// deliver between one kernel's last reads and the next kernel's first.
constexpr int kPrefetchBytes = 8 << 20;

// Costs beyond those of `estimate_ns`, likewise fitted on an H100.

/// The cost of a pair of blocks, for its exchange of sums and its slower start. A pair whose rings
/// hold all of its weights can start late without loss, and has the lower cost.
constexpr double kPairNs = 550;
constexpr double kLatePairNs = 250;
/// A tiled kernel's fixed cost: converting the activations, starting, and exchanging split-K sums.
constexpr double kTiledNs = 5000;
/// A tiled kernel's further cost with up to eight tokens. A model's other products then stream, and
/// cannot overlap with it.
constexpr double kAmongStreamsNs = 2500;
/// The time in which a tiled kernel's two warpgroups unpack a tile, however few bytes it has.
constexpr double kTiledTileNs = 80;

struct Candidate {
  int group_tokens;
  int budget;  ///< The block's bytes of shared memory.
  bool paired = false;
  bool adapted = false;
};

/// A slot holds a tile of any of the weights, and at the end of a run its warp's partial sums.
int slot_bytes(const MatmulShape& shape, int width) {
  return std::max(largest_tile_bytes(shape.weights), width * tiled::kSlabRows * 4);
}

int most_block_slabs(int tokens, const DeviceInfo& device) {
  return std::min(kMaxBlockSums / round_up(tokens, 2), int{kMaxBlockSlabs}) /
         (device.turing ? 4 : 1);
}

/// The bytes of each part of a block's shared memory, but for its rings and tables.
struct Parts {
  Parts(const Candidate& candidate, int64_t slabs, int64_t tiles) {
    const int tokens = candidate.group_tokens;
    const int width = round_up(tokens, StreamPlan::kMmaTokens);
    activations = tokens * (tiles * tiled::kTileCols + StreamPlan::kRowPadding) * 2;
    scales = (tiles + 1) * width * 4;
    squares = tiles * width * 8;
    row_scales = slabs * tiled::kSlabRows * 4;
    sums = round_up(tokens, 2) * row_scales;
    adapter_sums = candidate.adapted ? sums : 0;
    inbox = candidate.paired ? StreamPlan::kInboxBytes + sums / slabs * ceil_div(slabs, 2) : 0;
    outputs = slabs * StreamPlan::kSlabOutputBytes;
  }

  int64_t total() const {
    return activations + scales + squares + sums + adapter_sums + inbox + row_scales + outputs;
  }

  int64_t activations, scales, squares, sums, adapter_sums, inbox, row_scales, outputs;
};

int bits_to_number(int64_t count) {
  return static_cast<int>(std::bit_width(static_cast<uint64_t>(count - 1)));
}

/// Offers the candidate's plan, if that fits.
void offer(Cheapest<StreamPlan>& cheapest, const MatmulShape& shape, const Candidate& candidate,
           const DeviceInfo& device) {
  const int tokens = candidate.group_tokens;
  const int width = round_up(tokens, StreamPlan::kMmaTokens);
  const bool alone = tokens > StreamPlan::kMmaTokens;
  const int pair_bits = candidate.paired ? 1 : 0;
  const int64_t slabs = shape.row_groups(tiled::kSlabRows);
  const int64_t tiles = ceil_div(shape.cols, tiled::kTileCols) >> pair_bits;
  const int64_t token_groups = ceil_div(shape.tokens, tokens);
  const int64_t wave = std::max<int64_t>(device.multiprocessors / (token_groups << pair_bits), 1);
  const int64_t blocks =
      std::min(slabs, ceil_div(slabs, most_block_slabs(tokens, device) * wave) * wave);
  const int64_t block_slabs = ceil_div(slabs, blocks);
  const int64_t needed = blocks * token_groups << pair_bits;
  const Parts parts(candidate, block_slabs, tiles);
  // A block that is alone cannot start early, so its activations queue behind its first weights.
  const auto rings = fit_rings(shape.weights, block_slabs * tiles, slot_bytes(shape, width),
                               candidate.budget - parts.total(),
                               alone ? Rings::kMinSlots : Rings::kMaxSlots, device);
  if (!rings || needed > std::numeric_limits<int>::max()) return;

  // If a pair's rings hold all of its weights, those reads are not urgent. Starting them late keeps
  // them from delaying the activations of the previous kernel.
  const bool starts_late = candidate.paired && !alone && rings->hold_whole_runs();
  // A pair does not hold back the next kernel: a cluster takes too long to launch for that to help.
  const bool holds = !candidate.paired && !alone && !candidate.adapted && !shape.prefetches;
  int end = rings->bytes();
  const auto take = [&](int64_t bytes) {
    return std::exchange(end, end + static_cast<int>(bytes));
  };
  const StreamPlan plan{
      .blocks = static_cast<int>(blocks),
      .pair_bits = pair_bits,
      .token_groups = static_cast<int>(token_groups),
      .group_tokens = tokens,
      .duo_bits = bits_to_number(ceil_div(std::min(tokens, StreamPlan::kMmaTokens), 2)),
      .share_bits = std::max(bits_to_number(StreamPlan::kWarps) - bits_to_number(tiles), 0),
      .grid =
          std::max(static_cast<int>(needed), device.dependent_launch ? device.multiprocessors : 0),
      .alone = alone,
      .block_slabs = static_cast<int>(block_slabs),
      .full_blocks = static_cast<int>(slabs - (block_slabs - 1) * blocks),
      .warps = rings->warps,
      .slab_tiles = Divisor(static_cast<int>(tiles)),
      .warp_tiles = Divisor(rings->run_tiles),
      .slots = rings->slots,
      .slot_bytes = rings->slot_bytes,
      .early_slots = starts_late ? rings->slots : ceil_div(rings->slots, 2),
      .ahead_bytes = rings->ahead_tiles() * rings->slot_bytes,
      .starts_late = starts_late,
      .hold_tiles = holds ? rings->hold_tiles(slabs, blocks) : 0,
      .table_copies = rings->table_copies,
      .shared = {take(rings->table_bytes), take(parts.activations), take(parts.scales),
                 take(parts.squares), take(parts.sums), take(parts.adapter_sums), take(parts.inbox),
                 take(parts.row_scales), take(parts.outputs),
                 take(int64_t{rings->warps} * rings->slots * Rings::kBarrierBytes)},
      .shared_bytes = candidate.budget};
  const double pair_ns = !candidate.paired ? 0 : starts_late ? kLatePairNs : kPairNs;
  cheapest.offer(plan,
                 pair_ns + estimate_ns(shape, *rings,
                                       {.blocks = needed,
                                        .activation_bytes = parts.activations,
                                        .readers = token_groups,
                                        .octets = width / StreamPlan::kMmaTokens,
                                        .leaves_room = candidate.budget < device.shared_bytes},
                                       device));
}

bool may_pair(const MatmulShape& shape, const DeviceInfo& device) {
  return device.hopper && device.multiprocessors % 2 == 0 &&
         ceil_div(shape.cols, tiled::kTileCols) % 2 == 0;
}

/// Offers blocks of `tokens` tokens: single or in pairs, in half of a multiprocessor or all.
void offer_sizes(Cheapest<StreamPlan>& cheapest, const MatmulShape& shape, int64_t tokens,
                 const DeviceInfo& device, bool adapted = false) {
  for (const int budget : {device.half_shared_bytes(), device.shared_bytes}) {
    const bool can_share = device.dependent_launch && tokens <= StreamPlan::kMmaTokens;
    if (budget < device.shared_bytes && !can_share) continue;
    offer(cheapest, shape, {static_cast<int>(tokens), budget, false, adapted}, device);
    if (!adapted && may_pair(shape, device))
      offer(cheapest, shape, {static_cast<int>(tokens), budget, true}, device);
  }
}

/// The estimated time of a tiled kernel for the same product.
double tiled_ns(const MatmulShape& shape, const DeviceInfo& device) {
  const double tiles = static_cast<double>(shape.row_groups(tiled::kSlabRows)) *
                       static_cast<double>(ceil_div(shape.cols, tiled::kTileCols));
  const double loop =
      std::max(reading_ns(shape, device), tiles / device.multiprocessors * kTiledTileNs);
  // Without wgmma, the tiled kernel's tile is so wide that it is faster to stream the weights twice
  // for a few tokens.
  return kTiledNs + (shape.tokens <= StreamPlan::kMmaTokens ? kAmongStreamsNs : 0) +
         loop * (device.hopper ? 1 : 2);
}

/// Whether a block has room for its rings and for these tokens, which must be at most eight,
/// however many slabs it gets. If this holds for some number of tokens, it holds for fewer.
bool surely_fits(const MatmulShape& shape, const DeviceInfo& device) {
  if (shape.tokens > StreamPlan::kMmaTokens) return false;
  const bool paired = may_pair(shape, device);
  const int64_t tiles = ceil_div(shape.cols, tiled::kTileCols) / (paired ? 2 : 1);
  int64_t most = 0;
  for (int tokens = 1; tokens <= shape.tokens; ++tokens)
    most =
        std::max(most, Parts({tokens, 0, paired}, most_block_slabs(tokens, device), tiles).total());
  const int rings = std::max(
      wanted_ring_bytes(device),
      Rings::kMinSlots * (slot_bytes(shape, StreamPlan::kMmaTokens) + Rings::kBarrierBytes));
  return most + stream_table_bytes(shape.weights, 1) + rings <= device.shared_bytes;
}

}  // namespace

std::optional<StreamPlan> plan_stream(const MatmulShape& shape, MatmulPath path,
                                      const DeviceInfo& device) {
  const bool forced = path == MatmulPath::kStream;
  const int widest = device.hopper ? StreamPlan::kMaxTokens : StreamPlan::kMmaTokens;
  if (!forced && (path != MatmulPath::kAuto || (!device.hopper && shape.tokens > widest)))
    return {};

  // The tokens are taken all at once, or in groups that each read the weights.
  Cheapest<StreamPlan> cheapest;
  if (shape.tokens <= widest || forced)
    offer_sizes(cheapest, shape, std::min<int64_t>(shape.tokens, widest), device);
  if (surely_fits(shape, device) && cheapest.plan()) return cheapest.plan();
  const int64_t group =
      shape.tokens > StreamPlan::kMmaTokens ? StreamPlan::kMmaTokens : ceil_div(shape.tokens, 2);
  offer_sizes(cheapest, shape, group, device);
  if (!forced) return cheapest.ns() < tiled_ns(shape, device) ? cheapest.plan() : std::nullopt;

  for (int64_t tokens = group - 1; tokens > 0 && !cheapest.plan(); --tokens)
    offer_sizes(cheapest, shape, tokens, device);
  require(cheapest.plan().has_value(), "matmul: ", shape.tokens, " tokens of ", shape.cols,
          " columns are too large for the streaming kernel on this GPU");
  return cheapest.plan();
}

bool always_streams(const MatmulShape& shape, MatmulPath path, const DeviceInfo& device) {
  if (path == MatmulPath::kStream) return plan_stream(shape, path, device).has_value();
  return path == MatmulPath::kAuto && surely_fits(shape, device);
}

std::optional<AdaptedStreamPlan> plan_adapted_stream(const MatmulShape& shape, const Lora& lora,
                                                     MatmulPath path, const DeviceInfo& device) {
  const int64_t slabs = ceil_div(lora.a.rows, tiled::kSlabRows);
  // Each slab of the product must be one of the second matrix.
  const bool in_step =
      std::ranges::all_of(shape.weights.first(shape.weights.size() - 1),
                          [](const Weight& w) { return w.rows % tiled::kSlabRows == 0; });
  if ((path != MatmulPath::kAuto && path != MatmulPath::kStream) ||
      shape.tokens > StreamPlan::kMmaTokens || lora.a.format != Format::kF16 ||
      lora.b.format != Format::kF16 || !in_step || slabs == 0 ||
      slabs > std::min(int{kMaxAdapterSlabs}, device.multiprocessors / 4)) {
    return {};
  }
  DeviceInfo share = device;
  share.multiprocessors -= static_cast<int>(slabs);
  Cheapest<StreamPlan> product, reduction;
  offer_sizes(product, shape, shape.tokens, share, /*adapted=*/true);
  if (!product.plan() || product.ns() >= tiled_ns(shape, device)) return {};
  share.multiprocessors = static_cast<int>(slabs);
  offer(reduction, {shape.tokens, shape.cols, {&lora.a, 1}},
        {static_cast<int>(shape.tokens), product.plan()->shared_bytes}, share);
  if (!reduction.plan()) return {};
  AdaptedStreamPlan plan{*reduction.plan(), *product.plan()};
  // The main product's blocks wait for the reduction, which reads little, so it is not paced.
  plan.reduction.early_slots = plan.reduction.slots;
  plan.reduction.hold_tiles = 0;
  return plan;
}

int prefetched_slab_bytes(const Weight& weight) {
  if (weight.rows == 0) return 0;
  const int64_t share = kPrefetchBytes / ceil_div(weight.rows, tiled::kSlabRows);
  return static_cast<int>(
      std::min(share / 128 * 128, tiled::shape_of(weight.format).slab_bytes(weight.cols)));
}

std::ostream& operator<<(std::ostream& out, const StreamPlan& plan) {
  out << "stream: " << plan.blocks << (plan.pair_bits > 0 ? " pairs of" : "") << " blocks of "
      << plan.warps << " warps x " << plan.slots << " slots in " << plan.shared_bytes / 1024
      << " KB" << (plan.alone ? ", alone" : "");
  if (plan.table_copies > 1) out << ", " << plan.table_copies << " copies of each table";
  if (plan.token_groups > 1) {
    out << ", for each of " << plan.token_groups << " groups of " << plan.group_tokens << " tokens";
  }
  return out;
}

}  // namespace qmill
