#include "plan/attention/tiles.h"

#include "base/require.h"

namespace qmill::attn {
namespace {

/// The most bytes of keys and values in a section (see `QueryTiling`): half of an H100's L2.
constexpr int64_t kSectionBytes = 24 << 20;
constexpr int kMaxTileHeads = 16;

int largest_divisor(int number, int64_t limit) {
  auto divisor = static_cast<int>(std::clamp<int64_t>(limit, 1, number));
  while (number % divisor != 0) --divisor;
  return divisor;
}

}  // namespace

QueryTiling QueryTiling::of(const Problem& problem, int rows, int slice_channels, int blocks) {
  const Batch& batch = problem.batch;
  const bool heads_differ = problem.visibility.blocks.head_step != 0;
  QueryTiling tiling{};
  tiling.tile_heads =
      heads_differ ? 1 : largest_divisor(problem.group, std::min(rows, kMaxTileHeads));
  tiling.tile_tokens = rows / tiling.tile_heads * blocks;
  tiling.heads_reciprocal = ceil_div(1 << 16, tiling.tile_heads);
  tiling.slice_channels = slice_channels;
  tiling.slices = Divisor(ceil_div(problem.out.dim, slice_channels));
  tiling.group = Divisor(problem.group);
  tiling.min_tokens = 1;
  tiling.uniform = problem.visibility.ahead == kMaxCount && !batch.ragged &&
                   batch.queries.lengths == nullptr && batch.keys.lengths == nullptr &&
                   batch.keys.starts == nullptr;

  const int64_t ranks =
      batch.ragged ? tiling.ranks_before(batch.sequences, batch.queries.limit)
                   : int64_t{batch.sequences} * ceil_div(batch.queries.limit, tiling.tile_tokens);
  const int64_t columns =
      int64_t{problem.queries.heads / tiling.tile_heads} * tiling.slices.value();
  require(columns <= kMaxCount && ranks * columns <= 2 * int64_t{kMaxCount},
          "attention: the call has ", ranks, " x ", columns,
          " tiles, which is more than one launch holds");
  tiling.ranks = static_cast<int>(ranks);
  tiling.columns = static_cast<int>(columns);

  // A cache's capacity says little about its sequences' lengths, so the number of queries serves as
  // a lower bound.
  const int64_t keys = batch.paged ? batch.queries.limit : batch.keys.limit;
  const int64_t head_bytes =
      std::max<int64_t>(1, 2 * keys * (problem.keys.dim + problem.values.dim));
  const int kv_heads = problem.keys.heads;
  const int section =
      largest_divisor(kv_heads, kSectionBytes / head_bytes) * (tiling.columns / kv_heads);
  tiling.section = Divisor(section);
  tiling.section_slots = Divisor(section * tiling.ranks);
  if (!batch.ragged) tiling.sequence_ranks = Divisor(tiling.ranks / batch.sequences);
  return tiling;
}

}  // namespace qmill::attn
