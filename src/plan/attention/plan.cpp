#include "plan/attention/plan.h"

#include <algorithm>
#include <bit>

#include "base/require.h"
#include "plan/attention/prefix_pass.h"

namespace qmill::attn {
namespace {

int widest_head(const Problem& problem) { return std::max(problem.keys.dim, problem.values.dim); }

int padded_dim(const Problem& problem) {
  const int smallest = problem.scoring.table_count > 0 ? kMinTableDim : 64;
  return std::clamp(static_cast<int>(std::bit_ceil<unsigned>(widest_head(problem))), smallest,
                    kMaxHeadDim);
}

/// Whether TMA can copy the tiles straight from their tensors. `self_attention` first writes its
/// queries to the workspace, where they are always aligned.
bool is_direct(const Problem& problem) {
  return problem.keys.aligned && problem.values.aligned &&
         (problem.prepares || problem.queries.aligned);
}

TileKernel choose_tile_kernel(const Problem& problem, AttentionPath path,
                              const DeviceInfo& device) {
  if (problem.keys.type == DType::kF32) {
    require(path == AttentionPath::kAuto, "attention: a forced path takes f16 or bf16, not f32");
    return TileKernel::kScalar;
  }
  const bool fits = widest_head(problem) <= kMaxHeadDim;
  if (path == AttentionPath::kWgmma) {
    require(device.hopper, "attention: the wgmma path needs a Hopper GPU and an sm_90a build");
    require(fits, "attention: a head has ", widest_head(problem),
            " channels, and the wgmma path takes at most ", kMaxHeadDim);
    require(is_direct(problem),
            "attention: the wgmma path needs 16-bit heads in whole, aligned 16-byte pieces");
  }
  const bool wgmma = path != AttentionPath::kMma && device.hopper && fits && is_direct(problem);
  // A TMA tensor map cannot describe a tensor without elements.
  return wgmma && problem.keys.tokens > 0 ? TileKernel::kWgmma : TileKernel::kMma;
}

/// With at most this many keys, split-KV gains nothing, and a tile kernel is the faster one for
/// several queries.
constexpr int kMaxUnsplitKeys = 256;

/// Whether `decode_tokens` can be positive. It depends on shapes alone, and sizes the workspace.
bool may_decode(const Problem& problem) {
  const Batch& batch = problem.batch;
  if (problem.prepares || (batch.ragged && batch.paged)) return true;
  return batch.queries.limit <= int64_t{kMaxDecodeTokens} * (batch.ragged ? batch.sequences : 1);
}

/// Whether the wgmma kernel is faster for a batch with a few queries in each sequence. That is so
/// if it has a tile for each multiprocessor and the decode kernel would read the keys more than
/// once.
bool fills_tiles(const Problem& problem, TileKernel kernel, const DeviceInfo& device) {
  const Batch& batch = problem.batch;
  const int tokens = batch.queries.limit / (batch.ragged ? batch.sequences : 1);
  const DecodeShape shape{padded_dim(problem), true};
  return kernel == TileKernel::kWgmma && batch.max_queries <= kMaxDecodeTokens &&
         batch.sequences * problem.keys.heads >= device.multiprocessors &&
         int64_t{std::min(tokens, batch.max_queries)} * problem.group > shape.rows();
}

/// The most queries of a sequence that goes to the decode kernel. A tile kernel takes the others.
int decode_tokens(const Problem& problem, AttentionPath path, TileKernel kernel,
                  const DeviceInfo& device) {
  const Batch& batch = problem.batch;
  const bool several = path == AttentionPath::kAuto && !fills_tiles(problem, kernel, device);
  const DecodeShape shape{.dim = padded_dim(problem), .wide = several, .turing = device.turing};
  const int most = std::min(batch.max_queries, shape.tokens());
  // Only the device knows whether a ragged batch has sequences with so few queries, unless it has
  // just one sequence.
  if (batch.max_queries > most && (!batch.ragged || batch.sequences == 1)) return 0;
  if (problem.prepares) return most;
  const bool readable =
      problem.keys.quantized() || (problem.keys.aligned && problem.values.aligned);
  if (path != AttentionPath::kAuto || !may_decode(problem) || !readable ||
      widest_head(problem) > kMaxHeadDim) {
    return 0;
  }
  const int keys = batch.keys.limit / (batch.keys.starts != nullptr ? batch.sequences : 1);
  if (batch.max_queries > 1 && !batch.paged && keys <= kMaxUnsplitKeys) return 0;
  return most;
}

/// A relay costs each block about this many steps on an H100, and must save at least as many.
constexpr int kRelayCostSteps = 3;

/// Whether `plan_relay` can give a relay. It depends on shapes alone, and sizes the workspace.
bool may_relay(const Problem& problem, const DeviceInfo& device) {
  const Batch& batch = problem.batch;
  const double rows = 1.0 * batch.sequences * batch.queries.limit * problem.queries.heads;
  const int slices = ceil_div(problem.out.dim, kMaxSliceChannels);
  return device.hopper && problem.keys.type != DType::kF32 && !problem.keys.quantized() &&
         widest_head(problem) <= kMaxHeadDim && problem.visibility.ahead == kMaxCount &&
         !batch.ragged && rows * slices > wgmma_rows(kMaxHeadDim) * device.multiprocessors / 2.0 &&
         batch.keys.limit > kRelayCostSteps * wgmma_step_keys(kMaxHeadDim);
}

RelayPlan plan_relay(const Problem& problem, const Plan& plan) {
  constexpr int kMost = 1 << 20;  // Keeps the schedule within 32 bits.
  const int tiles = plan.tiling.slots();
  const int blocks = plan.tile_clusters();
  const int steps = ceil_div(problem.batch.keys.limit, wgmma_step_keys(plan.padded_dim));
  const int last_wave = tiles % blocks;
  const Batch& batch = problem.batch;
  const bool may_be_even =
      batch.queries.lengths == nullptr && batch.keys.starts == nullptr &&
      (batch.keys.lengths == nullptr || batch.sequences <= RelayPlan::kMaxSequences);
  if (!may_be_even || last_wave == 0 || std::max(tiles, steps) > kMost ||
      (blocks - last_wave) * steps < kRelayCostSteps * blocks) {
    return {};
  }
  // The tiles of the last two waves are split. So each block gets more than a tile's work, and no
  // tile is cut twice.
  return {TileSchedule(tiles, 1, steps, blocks, blocks + last_wave, blocks), steps};
}

/// The share of the time that clusters of two blocks save, measured under sustained load on an H200
/// with heads of 128.
constexpr double kClusterGain = 0.03;
/// Clusters save power. Problems with fewer keys than this are bound by latency instead.
constexpr int kMinClusterKeys = 1024;

/// Whether `paired`, whose tiles clusters of two blocks take, is faster than `single`. Its larger
/// tiles have more rows of padding, and more scores that a causal mask or a window hides.
bool clusters_pay(const Problem& problem, const QueryTiling& single, const QueryTiling& paired,
                  const DeviceInfo& device) {
  if (device.multiprocessors % 2 != 0) return false;
  const Visibility& visibility = problem.visibility;
  if (single.slots() < device.multiprocessors || visibility.blocks.present) return false;
  const Batch& batch = problem.batch;
  // A cache's capacity says little about its sequences' lengths, so the number of queries serves as
  // a lower bound.
  const Extents& extents = batch.paged ? batch.queries : batch.keys;
  const double keys = 1.0 * extents.limit / (extents.starts != nullptr ? batch.sequences : 1);
  const double seen = std::min<double>(keys / 2, visibility.behind / 2.0);
  const double hidden = visibility.ahead == kMaxCount ? 0 : single.tile_tokens / (2 * seen + 1);
  const double padding = 2.0 * paired.ranks / single.ranks - 1;
  return keys >= kMinClusterKeys && hidden + padding < kClusterGain;
}

}  // namespace

Plan plan_attention(const Problem& problem, AttentionPath path, const DeviceInfo& device) {
  const Batch& batch = problem.batch;
  const TileKernel kernel = choose_tile_kernel(problem, path, device);
  Plan plan;
  plan.padded_dim = padded_dim(problem);
  plan.turing = device.turing;
  // Tiles of a quantized cache become bf16, which has the range for any scale.
  plan.operand_type = problem.keys.quantized() ? DType::kBF16 : problem.keys.type;

  if (const int tokens = decode_tokens(problem, path, kernel, device); tokens > 0) {
    const DecodeShape shape{.dim = plan.padded_dim, .wide = tokens > 1, .turing = device.turing};
    plan.decode = DecodeSplit::of(problem, shape, tokens, device);
    if (shape.may_be_small() && plan.decode.units > DecodeSplit::max_slots(shape, device)) {
      plan.small_blocks = true;
      plan.decode = DecodeSplit::of(problem, plan.decode_shape(), tokens, device);
    }
    if (batch.prefixes.present()) {
      const Problem packs = prefix_pass(problem);
      const DecodeShape wide{.dim = plan.padded_dim, .wide = true, .turing = device.turing};
      plan.prefixes = DecodeSplit::of(packs, wide, packs.batch.max_queries, device);
    }
    if (batch.max_queries <= tokens) return plan;
  }

  int rows = kScalarRows;
  if (kernel == TileKernel::kMma) rows = mma_rows(plan.padded_dim);
  if (kernel == TileKernel::kWgmma) rows = wgmma_rows(plan.padded_dim);
  plan.tile_kernel = kernel;
  plan.tiling = QueryTiling::of(problem, rows, kMaxSliceChannels);
  plan.tile_blocks = plan.tiling.slots();
  if (kernel == TileKernel::kWgmma) {
    const QueryTiling paired = QueryTiling::of(problem, rows, kMaxSliceChannels, 2);
    if (clusters_pay(problem, plan.tiling, paired, device)) {
      plan.tiling = paired;
      plan.tile_cluster = 2;
    }
    const int clusters = device.multiprocessors / plan.tile_cluster;
    plan.tile_blocks = std::min(plan.tiling.slots(), clusters) * plan.tile_cluster;
    if (may_relay(problem, device)) plan.relay = plan_relay(problem, plan);
  }
  plan.tiling.min_tokens = plan.decode.max_tokens + 1;
  return plan;
}

std::string describe(const Plan& plan) {
  std::string text = concat("head size ", plan.padded_dim);
  if (plan.tile_kernel != TileKernel::kNone) {
    constexpr const char* kNames[] = {"", "scalar", "mma", "wgmma"};
    text += concat(", ", kNames[static_cast<int>(plan.tile_kernel)], " in ", plan.tile_blocks,
                   " blocks, tiles of ", plan.tiling.tile_tokens, " tokens x ",
                   plan.tiling.tile_heads, " heads");
  }
  if (plan.tile_cluster > 1) text += concat(" for clusters of ", plan.tile_cluster);
  if (plan.relay.steps > 0) text += concat(", ", plan.relay.schedule.split_tiles(), " in a relay");
  if (const DecodeSplit& decode = plan.decode; decode.units > 0) {
    text += concat(", decode of up to ", decode.max_tokens, " x ",
                   int{decode.part_heads[decode.max_tokens - 1]}, " rows in ", decode.blocks,
                   plan.small_blocks ? " small" : "", " blocks, with ", decode.slots(),
                   " slots for splits");
  }
  if (plan.prefixes.units > 0)
    text += concat(", shared prefixes in ", plan.prefixes.blocks, " blocks");
  return text;
}

WorkspaceLayout WorkspaceLayout::of(const Problem& problem, const DeviceInfo& device) {
  const int dim = padded_dim(problem);
  const size_t relay = may_relay(problem, device)
                           ? relay_row_bytes(std::min(dim, kMaxSliceChannels)) * wgmma_rows(dim) *
                                 device.multiprocessors
                           : 0;
  if (!may_decode(problem)) return {.bytes = relay};
  const auto partials = [&](bool wide) {
    DecodeShape shape{.dim = dim, .wide = wide, .turing = device.turing};
    shape.small = shape.may_be_small();
    return round_up<size_t>(
        shape.partial_bytes() * shape.rows() * DecodeSplit::max_slots(shape, device), 256);
  };
  WorkspaceLayout layout{.queries_offset = partials(problem.batch.queries.limit > 1),
                         .prefix_partials_offset = partials(false),
                         .prefix_results_offset = partials(false) + partials(true)};
  const size_t tokens = problem.prepares ? problem.queries.tokens : 0;
  const size_t queries = sizeof(uint16_t) * tokens * problem.queries.heads * problem.keys.dim;
  layout.bytes = std::max(layout.queries_offset + queries, relay);
  if (problem.batch.prefixes.present()) {
    layout.bytes = layout.prefix_results_offset +
                   DecodeShape{dim, false}.partial_bytes() * tokens * problem.queries.heads;
  }
  return layout;
}

}  // namespace qmill::attn
