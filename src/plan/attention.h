// Which kernels compute a self-attention call on a GPU, and how they share the work.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "args/attention.h"
#include "base/integer.h"
#include "plan/device_info.h"

namespace qmill {

/// The query heads that one decode block serves: the columns of an mma.
inline constexpr int kDecodeHeads = 8;

struct AttentionShape {
  int tokens = 0;
  int sequences = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  bool ragged = false;  ///< Whether a sequence may bring other than one token.
};

struct AttentionPlan {
  int padded_dim = 0;  ///< The head size that the kernels are built for.

  /// One for each sequence, KV head and `kDecodeHeads` of its query heads. 0 without decoding.
  int decode_units = 0;
  int max_splits = 1;  ///< The blocks launched for each unit.

  PrefillPath prefill = PrefillPath::kAuto;  ///< Never `kAuto` when there are tiles.
  int tile_slots = 0;                        ///< As `QueryTiling` counts them. 0 without prefill.
  int prefill_blocks = 0;

  /// The workspace holds the decode blocks' partial results, then the prepared queries.
  size_t queries_offset = 0;
  size_t workspace_bytes = 0;
};

/// Throws if `path` cannot serve this shape or device.
AttentionPlan plan_attention(const AttentionShape& shape, PrefillPath path,
                             const DeviceInfo& device);

std::string describe(const AttentionPlan& plan);

/// The bytes of a block's result for one head: its unnormalized output and softmax state.
constexpr size_t decode_partial_bytes(int padded_dim) { return (padded_dim + 4) * sizeof(float); }

/// The blocks that share a sequence whose keys would take one block `rounds` trips to memory.
/// Merging their results costs about as much as two trips.
constexpr int decode_splits(int rounds, int max_splits) {
  return rounds <= 2 ? 1 : ceil_div(rounds, ceil_div(rounds, max_splits));
}

constexpr int prefill_tile_rows(int padded_dim) { return padded_dim <= 128 ? 128 : 64; }

}  // namespace qmill
