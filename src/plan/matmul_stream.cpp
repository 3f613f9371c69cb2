#include "plan/matmul_stream.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <ostream>
#include <utility>

#include "base/require.h"
#include "formats/tiled/layout.h"
#include "plan/table_copies.h"

namespace qmill {
namespace {

// A warp's *run* is its share of a block's tiles, and its *ring* is the slots of shared memory that
// they pass through. The tuned constants were measured on an H100, over the projections of Llama 3
// 8B.

/// A block keeps sums for at most so many slabs times tokens, and so many slabs. Larger weights get
/// more blocks.
constexpr int kMaxBlockSums = 512;
constexpr int kMaxBlockSlabs = 128;
/// On Turing it keeps so many times fewer, because those would fill its shared memory.
constexpr int kTuringSlabsDivisor = 4;
/// The slots of a ring. On Turing it has one, because a warp waits for each copy at once.
constexpr int kMinSlots = 2;
constexpr int kMaxSlots = 4;
/// A plan is dropped if its activations leave less than this for all of a block's rings, because
/// too few weights would be in flight.
constexpr int kMinRingBytes = 56 * 1024;

/// What a block prefetches into L2 beyond its rings. It is about what memory delivers to the block
/// between the arrival of its activations and the end of its first tile.
constexpr int kAheadBytes = 30 * 1024;
/// A run is long if it goes so many times round its ring. Only long runs gain by that prefetch.
constexpr int kLongRunRings = 3;
constexpr int kLongRunTiles = kLongRunRings * kMinSlots;

/// The share of a long run after which a block lets the next kernel start (PDL). If it were larger,
/// the first blocks would end before that, and their multiprocessors would each take two blocks of
/// the next kernel.
constexpr int kHoldPercent = 62;
/// The same where unpacking is the bottleneck. Memory then no longer evens out the blocks' speeds,
/// so those with one slab fewer end much earlier.
constexpr int kUnpackingHoldPercent = 30;

/// With more bytes of activations than this, a block is faster as one of a pair that each read half
/// of them (split-K). The second limit is for pairs that start late.
constexpr int kPairedActivationBytes = 32 * 1024;
constexpr int kLatePairedActivationBytes = 12 * 1024;
/// Over eight tokens with more bytes of activations than this stream only in pairs.
constexpr int kWideActivationBytes = 64 * 1024;
/// Over eight tokens do not stream if lookups in a codebook of this size meet bank conflicts,
/// because shared memory would be the bottleneck.
constexpr int kLargeTableBytes = 4096;
/// If its blocks have at most so many 4-bit tiles, a product streams with any number of tokens. It
/// ends before a tiled kernel would.
constexpr int kSmallBlockTiles = 64;
/// A tile of fewer bytes takes longer to unpack than to read.
constexpr int kMemoryBoundTileBytes = 2048;
/// An adapter's first matrix takes a multiprocessor for each slab, which its product then lacks.
constexpr int kMaxAdapterSlabs = 12;
/// What a product prefetches of the next one's weight. It is about what memory can deliver between
/// one kernel's last reads and the next one's first.
constexpr int kPrefetchKilobytes = 8 * 1024;

/// A slot holds a tile of any of the weights, and at the end of a run its warp's partial sums.
int slot_bytes(const MatmulShape& shape, int group_tokens) {
  int most = round_up(group_tokens, StreamPlan::kMmaTokens) * tiled::kSlabRows * sizeof(float);
  for (const Weight& weight : shape.weights) {
    most = std::max(most, tiled::shape_of(weight.format).tile_bytes());
  }
  return most;
}

struct Request {
  int group_tokens;
  int budget;            ///< Of shared memory.
  int least_ring_bytes;  ///< What must be left of that for the slots.
  bool paired = false;
  bool adapted = false;
};

/// Fits as many warps and slots as it can.
std::optional<StreamPlan> fit(const MatmulShape& shape, const Request& request,
                              const DeviceInfo& device) {
  const int group_tokens = request.group_tokens;
  const int summed = std::max(shape.summed, 1);
  const int inputs = group_tokens * summed;
  const int width = round_up(inputs, StreamPlan::kMmaTokens);
  const int summed_tokens = round_up(group_tokens, 2);
  const int pair_bits = request.paired ? 1 : 0;
  const int64_t slabs = shape.row_groups(tiled::kSlabRows);
  const int64_t tiles = ceil_div(shape.cols, tiled::kTileCols) >> pair_bits;
  const int64_t token_groups = ceil_div(shape.tokens, group_tokens);
  const int64_t wave = std::max<int64_t>(device.multiprocessors / (token_groups << pair_bits), 1);
  const int64_t most_slabs = std::min(kMaxBlockSums / summed_tokens, int{kMaxBlockSlabs}) /
                             (device.turing ? kTuringSlabsDivisor : 1) / summed;
  const int min_slots = device.turing ? 1 : kMinSlots;
  const int64_t blocks = std::min(slabs, ceil_div(slabs, most_slabs * wave) * wave);
  const int64_t block_slabs = ceil_div(slabs, blocks);

  const int64_t activations = inputs * (tiles * tiled::kTileCols + StreamPlan::kRowPadding) * 2;
  const int64_t scales = (tiles + 1) * width * 4;
  const int64_t squares = tiles * width * 8;
  const int64_t row_scales = block_slabs * summed * tiled::kSlabRows * 4;
  const int64_t sums = summed_tokens * row_scales;
  const int64_t adapter_sums = request.adapted ? sums : 0;
  const int64_t inbox =
      request.paired ? StreamPlan::kInboxBytes + sums / block_slabs * ceil_div(block_slabs, 2) : 0;
  const int64_t outputs = block_slabs * summed * StreamPlan::kSlabOutputBytes;
  const int choices = shape.experts > 0 ? StreamPlan::kChoicesBytes : 0;
  const int least_tables = stream_table_bytes(shape.weights, 1);
  const int64_t room = request.budget - (least_tables + activations + scales + squares + sums +
                                         adapter_sums + inbox + row_scales + outputs + choices);
  const int slot = slot_bytes(shape, group_tokens);
  const int slot_cost = slot + StreamPlan::kBarrierBytes;
  const int64_t work = block_slabs * summed * tiles;
  // Copies of lookup tables get only the room that 16 rings leave. If they displace two warps, a
  // model's step in IQ4_NL is 16% slower.
  const int ring = StreamPlan::kWarps * min_slots * slot_cost;
  const int copies = table_copies(shape.weights, least_tables + room - ring, work);
  const int tables = stream_table_bytes(shape.weights, copies);
  const int64_t most_slots = (least_tables + room - tables) / slot_cost;
  const int64_t needed = blocks * token_groups << pair_bits;
  if (room < request.least_ring_bytes || most_slots < min_slots ||
      needed > std::numeric_limits<int>::max()) {
    return {};
  }

  // No more warps than get work, and no more slots than a warp has tiles.
  const int64_t warp_tiles =
      ceil_div(work, std::min<int64_t>(most_slots / min_slots, StreamPlan::kWarps));
  const int warps = static_cast<int>(ceil_div(work, warp_tiles));
  const bool alone = group_tokens > StreamPlan::kMmaTokens;
  // A block that is alone cannot start early, so its activations queue behind its first weights.
  // More slots would delay them further.
  const int slots = static_cast<int>(std::min<int64_t>(
      {most_slots / warps, warp_tiles, alone || device.turing ? min_slots : kMaxSlots}));
  // If all of a pair's weights fit its rings, they are in no hurry. Asking for them late keeps them
  // from delaying the activations of the kernel before.
  const bool starts_late = request.paired && !alone && slots == warp_tiles;
  const bool memory_bound = slot >= kMemoryBoundTileBytes;
  const bool looks_ahead = memory_bound && warp_tiles >= kLongRunRings * slots;
  // Holding the next kernel back times its first reads to fill the gap at this one's end. A cluster
  // takes too long to launch for that, and a prefetch hint fills the same gap.
  const bool holds = warp_tiles >= kLongRunTiles && !request.paired && !alone && !request.adapted &&
                     !shape.prefetches && shape.experts == 0;
  const int hold_percent = memory_bound ? kHoldPercent : kUnpackingHoldPercent;
  const auto bits_to_number = [](int64_t count) {
    return static_cast<int>(std::bit_width(static_cast<uint64_t>(count - 1)));
  };
  // Experts are known late, so their rings fill at once.
  const bool fills_early = starts_late || shape.experts > 0;
  int end = warps * slots * slot;
  const auto take = [&](int64_t bytes) {
    return std::exchange(end, end + static_cast<int>(bytes));
  };
  using enum StreamPlan::Work;
  return StreamPlan{
      .work = shape.summed > 0    ? kSum
              : shape.experts > 0 ? kSlot
                                  : kTokens,
      .blocks = static_cast<int>(blocks),
      .pair_bits = pair_bits,
      .token_groups = static_cast<int>(token_groups),
      .group_tokens = group_tokens,
      .summed = Divisor(summed),
      .width = width,
      .duo_bits = bits_to_number(ceil_div(std::min(group_tokens, StreamPlan::kMmaTokens), 2)),
      .share_bits = std::max(bits_to_number(StreamPlan::kWarps) - bits_to_number(tiles), 0),
      .grid =
          std::max(static_cast<int>(needed), device.dependent_launch ? device.multiprocessors : 0),
      .alone = alone,
      .block_slabs = static_cast<int>(block_slabs),
      .full_blocks = static_cast<int>(slabs - (block_slabs - 1) * blocks),
      .warps = warps,
      .slab_tiles = Divisor(static_cast<int>(tiles)),
      .warp_tiles = Divisor(static_cast<int>(warp_tiles)),
      .slots = slots,
      .slot_bytes = slot,
      .early_slots = fills_early ? slots : ceil_div(slots, 2),
      .ahead_bytes = looks_ahead ? ceil_div(kAheadBytes, warps * slot) * slot : 0,
      .starts_late = starts_late,
      .hold_tiles = holds ? static_cast<int>(warp_tiles) * hold_percent / 100 : 0,
      .table_copies = copies,
      .shared = {take(tables), take(activations), take(scales), take(squares), take(sums),
                 take(adapter_sums), take(inbox), take(row_scales), take(outputs), take(choices),
                 take(warps * slots * StreamPlan::kBarrierBytes)},
      .shared_bytes = request.budget};
}

bool may_pair(const MatmulShape& shape, const DeviceInfo& device) {
  return device.hopper && device.multiprocessors % 2 == 0 && shape.experts == 0 &&
         ceil_div(shape.cols, tiled::kTileCols) % 2 == 0;
}

/// Whether `pairs` beat single blocks, where both fit half a multiprocessor.
bool prefers_pairs(const MatmulShape& shape, const StreamPlan& pairs) {
  if (pairs.group_tokens == 1 && (shape.prefetches || !pairs.starts_late)) return false;
  const int64_t limit = pairs.starts_late ? kLatePairedActivationBytes : kPairedActivationBytes;
  return 2 * shape.cols * std::max(pairs.group_tokens, 2) > limit;
}

/// A plan that keeps enough weights in flight. In half a multiprocessor it lets the next kernel
/// start on its own weights beside it.
std::optional<StreamPlan> fit_well(const MatmulShape& shape, int group_tokens,
                                   const DeviceInfo& device, bool adapted = false) {
  const bool pairable = !adapted && may_pair(shape, device);
  const int slot = slot_bytes(shape, group_tokens);
  const auto in = [&](int budget, bool paired) {
    int least = std::min(int{kMinRingBytes}, device.shared_bytes / 4);
    if (paired) least = std::min(least, StreamPlan::kWarps * kMinSlots * slot);
    return fit(shape, {group_tokens, budget, least, paired, adapted}, device);
  };
  const auto whole = in(device.shared_bytes, pairable);
  if (!whole || group_tokens > StreamPlan::kMmaTokens) return whole;
  std::optional<StreamPlan> single, pairs;
  if (device.dependent_launch) single = in(device.half_shared_bytes(), false);
  if (pairable) pairs = in(device.half_shared_bytes(), true);
  const auto half = pairs && (!single || prefers_pairs(shape, *pairs)) ? pairs : single;
  if (!half) return whole;
  // A whole multiprocessor has room for more copies of a codebook, and so fewer bank conflicts. In
  // a long run that gains more than the next kernel's early start.
  const bool wants_copies = lookups_conflict(shape.weights, half->table_copies);
  const bool gains_copies = pairable && whole->table_copies > half->table_copies;
  return wants_copies && gains_copies && whole->warp_tiles.value() >= kLongRunTiles ? whole : half;
}

/// Whether a block has few tiles, even though each eight tokens have blocks of their own.
bool is_small(const MatmulShape& shape, const DeviceInfo& device) {
  const int pair_bits = may_pair(shape, device) ? 1 : 0;
  const int64_t wave =
      device.multiprocessors / (ceil_div(shape.tokens, StreamPlan::kMmaTokens) << pair_bits);
  if (wave == 0) return false;
  const int64_t tiles = ceil_div(shape.row_groups(tiled::kSlabRows), wave) *
                        (ceil_div(shape.cols, tiled::kTileCols) >> pair_bits);
  const int unit = tiled::shape_of(Format::kQ4_K).tile_bytes();
  return tiles * std::max(slot_bytes(shape, StreamPlan::kMmaTokens), unit) <=
         int64_t{kSmallBlockTiles} * unit;
}

/// For more tokens than one mma takes. None where a tiled kernel is faster.
std::optional<StreamPlan> fit_many(const MatmulShape& shape, const DeviceInfo& device) {
  if (!device.hopper) return {};
  if (is_small(shape, device)) return fit_well(shape, StreamPlan::kMmaTokens, device);
  if (shape.tokens > StreamPlan::kMaxTokens) return {};
  if (!may_pair(shape, device) && 2 * shape.cols * shape.tokens > kWideActivationBytes) return {};
  const auto plan = fit_well(shape, static_cast<int>(shape.tokens), device);
  if (!plan || plan->grid > device.multiprocessors) return {};
  const bool crowded = tiled::table_bytes(shape.weights) >= kLargeTableBytes &&
                       lookups_conflict(shape.weights, plan->table_copies);
  return crowded ? std::nullopt : plan;
}

/// Takes the tokens in groups as large as fit, each of which reads the weights.
StreamPlan fit_somehow(const MatmulShape& shape, const DeviceInfo& device) {
  const int widest = device.hopper ? StreamPlan::kMaxTokens : StreamPlan::kMmaTokens;
  const int64_t most = shape.experts > 0 ? 1 : std::min<int64_t>(shape.tokens, widest);
  for (int tokens = static_cast<int>(most); tokens > 0; --tokens) {
    if (auto plan = fit_well(shape, tokens, device)) return *plan;
  }
  if (auto plan = fit(shape, {1, device.shared_bytes, 0}, device)) return *plan;
  fail("matmul: ", shape.tokens, " tokens of ", shape.cols,
       " columns are too large for the streaming kernel on this GPU");
}

}  // namespace

std::optional<StreamPlan> plan_stream(const MatmulShape& shape, MatmulPath path,
                                      const DeviceInfo& device) {
  if (path == MatmulPath::kStream) return fit_somehow(shape, device);
  if (path != MatmulPath::kAuto) return {};
  if (shape.experts > 0) {
    // Sorting the slots pays once they outnumber the experts.
    return shape.tokens <= shape.experts ? fit_well(shape, 1, device) : std::nullopt;
  }
  if (shape.tokens > StreamPlan::kMmaTokens) return fit_many(shape, device);
  const int tokens = static_cast<int>(shape.tokens);
  if (auto plan = fit_well(shape, tokens, device); plan || device.hopper) return plan;
  // The int8 kernel's tile is too wide for so few tokens, even if they stream in two groups.
  return fit_well(shape, ceil_div(tokens, 2), device);
}

bool always_streams(const MatmulShape& shape, MatmulPath path, const DeviceInfo& device) {
  if (!plan_stream(shape, path, device)) return false;
  if (path == MatmulPath::kStream) return true;
  // Fewer tokens or slots may leave a block with more slabs, whose sums need room.
  if (shape.experts == 0) {
    MatmulShape fewer = shape;
    return device.hopper || --fewer.tokens == 0 || always_streams(fewer, path, device);
  }
  Weight fullest = shape.weights[0];
  fullest.rows = std::min<int64_t>(fullest.rows, int64_t{kMaxBlockSlabs} * tiled::kSlabRows);
  DeviceInfo one_block = device;
  one_block.multiprocessors = 1;
  return fit_well({1, shape.cols, {&fullest, 1}, shape.experts}, 1, one_block).has_value();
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
  const int tokens = static_cast<int>(shape.tokens);
  DeviceInfo share = device;
  share.multiprocessors -= static_cast<int>(slabs);
  const auto product = fit_well(shape, tokens, share, /*adapted=*/true);
  if (!product) return {};
  share.multiprocessors = static_cast<int>(slabs);
  auto reduction =
      fit({shape.tokens, shape.cols, {&lora.a, 1}}, {tokens, product->shared_bytes, 0}, share);
  if (!reduction) return {};
  // The others wait for it, and it reads little.
  reduction->early_slots = reduction->slots;
  reduction->hold_tiles = 0;
  return AdaptedStreamPlan{*reduction, *product};
}

std::optional<ExpertStreamPlan> plan_expert_stream(const MatmulShape& gate_up,
                                                   const MatmulShape& down, int used,
                                                   const DeviceInfo& device) {
  const auto first = plan_stream(gate_up, MatmulPath::kAuto, device);
  if (!first || used > StreamPlan::kMaxSummed) return {};
  MatmulShape sums = down;
  sums.tokens /= used;
  sums.summed = used;
  const auto second = fit_well(sums, 1, device);
  if (!second) return {};
  return ExpertStreamPlan{*first, *second};
}

int prefetched_slab_bytes(const Weight& weight) {
  if (weight.rows == 0) return 0;
  const int64_t share =
      int64_t{kPrefetchKilobytes} * 1024 / ceil_div(weight.rows, tiled::kSlabRows);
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
