#include "plan/matmul_stream.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <ostream>
#include <utility>

#include "base/require.h"
#include "formats/tiled/layout.h"

namespace qmill {
namespace {

// The tuned constants were measured on an H100, over the projections of Llama 3 8B.

/// The most slabs times tokens whose sums a block keeps. Larger weights get more blocks.
constexpr int kMaxBlockSums = 512;
constexpr int kMaxBlockSlabs = 128;
constexpr int kMinSlots = 2;
constexpr int kMaxSlots = 4;
/// Streaming yields to another plan when its activations leave less than this for weights.
constexpr int kMinRingBytes = 56 * 1024;
/// About what memory delivers between one kernel's last reads and the next one's first.
constexpr int kPrefetchKilobytes = 8 * 1024;

/// A slot also takes its warp's last sums.
int slot_bytes(const MatmulShape& shape) {
  int most = StreamPlan::kMaxTokens * tiled::kSlabRows * sizeof(float);
  for (const Weight& weight : shape.weights) {
    most = std::max(most, tiled::shape_of(weight.format).tile_bytes());
  }
  return most;
}

/// Fits as many warps and slots as it can into `budget` bytes of shared memory, if that leaves
/// `least_ring_bytes` for the slots.
std::optional<StreamPlan> fit(const MatmulShape& shape, int group_tokens, int budget,
                              int least_ring_bytes, const DeviceInfo& device) {
  const int64_t slabs = shape.row_groups(tiled::kSlabRows);
  const int64_t tiles = ceil_div(shape.cols, tiled::kTileCols);
  const int64_t token_groups = ceil_div(shape.tokens, group_tokens);
  const int64_t wave = std::max<int64_t>(device.multiprocessors / token_groups, 1);
  const int64_t most_slabs = std::min(kMaxBlockSums / group_tokens, int{kMaxBlockSlabs});
  const int64_t blocks = std::min(slabs, ceil_div(slabs, most_slabs * wave) * wave);
  const int64_t block_slabs = ceil_div(slabs, blocks);

  const int64_t activations =
      group_tokens * (tiles * tiled::kTileCols + StreamPlan::kRowPadding) * 2;
  const int64_t scales = (tiles + 1) * StreamPlan::kMaxTokens * 4;
  const int64_t squares = tiles * StreamPlan::kMaxTokens * 8;
  const int64_t row_scales = block_slabs * tiled::kSlabRows * 4;
  const int64_t sums = group_tokens * row_scales;
  const int64_t outputs = block_slabs * 16;
  const int barriers = StreamPlan::kMaxWarps * kMaxSlots * 8;
  const int codebooks = tiled::codebook_bytes(shape.weights);
  const int64_t room = budget - (codebooks + activations + scales + squares + sums + row_scales +
                                 outputs + barriers);
  const int slot = slot_bytes(shape);
  if (room < std::max(least_ring_bytes, kMinSlots * slot) ||
      blocks * token_groups > std::numeric_limits<int>::max()) {
    return {};
  }

  // No more warps than get work, and no more slots than a warp has tiles.
  const int64_t work = block_slabs * tiles;
  const int64_t warp_tiles =
      ceil_div(work, std::min<int64_t>(room / slot / kMinSlots, StreamPlan::kMaxWarps));
  const int warps = static_cast<int>(ceil_div(work, warp_tiles));
  const int slots =
      static_cast<int>(std::min<int64_t>({room / slot / warps, warp_tiles, kMaxSlots}));
  const int needed = static_cast<int>(blocks * token_groups);
  int end = warps * slots * slot;
  const auto take = [&](int64_t bytes) {
    return std::exchange(end, end + static_cast<int>(bytes));
  };
  return StreamPlan{
      .blocks = static_cast<int>(blocks),
      .token_groups = static_cast<int>(token_groups),
      .group_tokens = group_tokens,
      .token_bits = static_cast<int>(std::bit_width(static_cast<unsigned>(group_tokens - 1))),
      .grid = device.dependent_launch ? std::max(needed, device.multiprocessors) : needed,
      .block_slabs = static_cast<int>(block_slabs),
      .full_blocks = static_cast<int>(slabs - (block_slabs - 1) * blocks),
      .warps = warps,
      .slab_tiles = Divisor(static_cast<int>(tiles)),
      .warp_tiles = Divisor(static_cast<int>(warp_tiles)),
      .slots = slots,
      .slot_bytes = slot,
      .shared = {take(codebooks), take(activations), take(scales), take(squares), take(sums),
                 take(row_scales), take(outputs), take(barriers)},
      .shared_bytes = budget};
}

/// A plan that keeps enough weights in flight. In half a multiprocessor it lets the next kernel
/// start on its own weights beside it.
std::optional<StreamPlan> fit_well(const MatmulShape& shape, int group_tokens,
                                   const DeviceInfo& device) {
  if (device.dependent_launch) {
    if (auto plan = fit(shape, group_tokens, device.half_shared_bytes(), kMinRingBytes, device)) {
      return plan;
    }
  }
  return fit(shape, group_tokens, device.shared_bytes,
             std::min(int{kMinRingBytes}, device.shared_bytes / 4), device);
}

/// Takes the tokens in groups as large as fit, each of which reads the weights.
StreamPlan fit_somehow(const MatmulShape& shape, const DeviceInfo& device) {
  const int64_t most =
      shape.experts > 0 ? 1 : std::min<int64_t>(shape.tokens, StreamPlan::kMaxTokens);
  for (int tokens = static_cast<int>(most); tokens > 0; --tokens) {
    if (auto plan = fit_well(shape, tokens, device)) return *plan;
  }
  if (auto plan = fit(shape, 1, device.shared_bytes, 0, device)) return *plan;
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
  if (shape.tokens > StreamPlan::kMaxTokens) return {};
  const int tokens = static_cast<int>(shape.tokens);
  if (auto plan = fit_well(shape, tokens, device); plan || device.hopper) return plan;
  // The int8 kernel's tile is too wide for so few tokens, even if they stream in two groups.
  return fit_well(shape, ceil_div(tokens, 2), device);
}

int prefetched_slab_bytes(const Weight& weight) {
  if (weight.rows == 0) return 0;
  const int64_t share =
      int64_t{kPrefetchKilobytes} * 1024 / ceil_div(weight.rows, tiled::kSlabRows);
  return static_cast<int>(
      std::min(share / 128 * 128, tiled::shape_of(weight.format).slab_bytes(weight.cols)));
}

std::ostream& operator<<(std::ostream& out, const StreamPlan& plan) {
  out << "stream: " << plan.blocks << " blocks of " << plan.warps << " warps x " << plan.slots
      << " slots in " << plan.shared_bytes / 1024 << " KB";
  if (plan.token_groups > 1) {
    out << ", for each of " << plan.token_groups << " groups of " << plan.group_tokens << " tokens";
  }
  return out;
}

}  // namespace qmill
