#include "plan/attention/decode.h"

#include <limits>

namespace qmill::attn {
namespace {

/// Merging the results of several blocks costs about as much as two rounds.
constexpr int kMergeRounds = 2;
/// To split a unit, a block must scan the lengths of the whole batch. Scanning this many sequences
/// costs about one round, so in a large batch longer units stay whole.
constexpr int kSequencesPerRound = 8;
constexpr int kMaxWholeRounds = 1 << 20;  ///< Keeps a whole unit's keys within 32 bits.

/// The most rows of a unit. One block prepares and merges all of a unit's rows, so smaller units
/// are faster while there are idle multiprocessors for them. The units of one KV head read the same
/// keys at the same time, so all but the first find them in L2.
int unit_rows(const Problem& problem, DecodeShape shape, int max_tokens, const DeviceInfo& device) {
  const int64_t all_rows = int64_t{max_tokens} * problem.group;
  const auto fits = [&](int rows) {
    const int64_t units = ceil_div(all_rows, rows) * problem.batch.sequences * problem.keys.heads;
    return units <= device.multiprocessors;
  };
  int rows = shape.rows();
  while (rows > shape.warp_rows() && fits(rows / 2)) rows /= 2;
  return rows;
}

}  // namespace

DecodeSplit DecodeSplit::of(const Problem& problem, DecodeShape shape, int max_tokens,
                            const DeviceInfo& device) {
  const int sequences = problem.batch.sequences;
  DecodeSplit split;
  split.max_tokens = max_tokens;
  const int rows = unit_rows(problem, shape, max_tokens, device);
  for (int i = 0; i < max_tokens; ++i) {
    split.parts[i] = ceil_div(problem.group, rows / (i + 1));
    split.part_heads[i] = static_cast<uint8_t>(ceil_div(problem.group, split.parts[i]));
  }
  split.kv_heads = Divisor(problem.keys.heads);
  split.max_parts = Divisor(split.parts[max_tokens - 1]);
  const int head_units = sequences * split.max_parts.value();
  split.units = head_units * problem.keys.heads;
  split.blocks = std::max(split.units, device.multiprocessors);
  split.head_slots = std::min(split.blocks, max_slots(shape, device)) / problem.keys.heads;
  split.whole_rounds = std::clamp(sequences / kSequencesPerRound, kMergeRounds, kMaxWholeRounds) *
                       (shape.small ? 2 : 1);
  split.max_weight = std::numeric_limits<int>::max() / std::max({head_units, split.head_slots, 1});
  return split;
}

}  // namespace qmill::attn
